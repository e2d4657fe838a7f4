// What the whole simulated process shares: settings, counters, contexts and the sticky error.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <mutex>
#include <string>

namespace sim {
using c10::Device, c10::DeviceIndex, c10::kCPU, c10::kCUDA;

constexpr int MAX_CARDS = 16;

// The settings, which README.md explains.
int card_count();
size_t card_bytes();
size_t trace_level();

// State is made with `new` and never destroyed, since tensors are still freed while the process exits.
// This one lock guards all of it.
std::unique_lock<std::recursive_mutex> lock();

struct Traffic {
  std::atomic<size_t> count, bytes;
};

struct Counters {
  Traffic uploads, downloads, peer, local, collectives;
  std::atomic<size_t> kernels, kernels_run, waits, pinned_total, pinned_peak, communicators;
  // The most cards that had work queued when the host began to wait.
  std::atomic<size_t> busy_cards;
};
inline Counters counters;

inline thread_local DeviceIndex current_card = 0;

// `card`, or the thread's current one for -1. Throws if there is no such card.
DeviceIndex resolve(DeviceIndex card);

// A card gets a context at its first use. A real one takes hundreds of MiB there.
void start_context(DeviceIndex card);
bool has_context(DeviceIndex card);

// Once queued work has failed, every later call fails too, as after a device-side assert.
void fail_for_good(std::string reason);
bool has_failed();
void throw_if_failed();
} // namespace sim
