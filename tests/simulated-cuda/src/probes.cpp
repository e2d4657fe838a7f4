// What tests and people can learn from the simulator. `tests/src/simulator.rs` calls the C functions.
#include "memory.h"

#include <ATen/core/Tensor.h>

#include <execinfo.h>
#include <unistd.h>

#include <csignal>
#include <map>

namespace sim {
namespace {
std::map<std::string_view, std::atomic<size_t> *> named_counters() {
  Counters &c = counters;
  return {{"uploads", &c.uploads.count},     {"uploaded_bytes", &c.uploads.bytes},
          {"downloads", &c.downloads.count}, {"downloaded_bytes", &c.downloads.bytes},
          {"peer_copies", &c.peer.count},    {"peer_bytes", &c.peer.bytes},
          {"local_copies", &c.local.count},  {"waits", &c.waits},
          {"kernels", &c.kernels},           {"kernels_run", &c.kernels_run},
          {"pinned_total", &c.pinned_total}, {"pinned_peak", &c.pinned_peak},
          {"nccl_calls", &c.collectives.count}, {"nccl_bytes", &c.collectives.bytes},
          {"busy_cards", &c.busy_cards},     {"nccl_communicators", &c.communicators}};
}

void print_counters() {
  std::string text = "simcuda:";
  for (auto [name, value] : named_counters()) text += c10::str(" ", name, "=", value->load());
  for (DeviceIndex card = 0; started && card < card_count(); ++card)
    text += c10::str(" peak_on_", int(card), "=", card_allocator().getDeviceStats(card).allocated_bytes[0].peak);
  std::cerr << text << "\n";
}

// Explains the crash. Returning repeats the fault, which then ends the process.
void on_segfault(int, siginfo_t *fault, void *) {
  if (uintptr_t(fault->si_addr) < CARD_HALF) return;
  dprintf(STDERR_FILENO, "simcuda: host code touched a card's memory at %p\n", fault->si_addr);
  void *frames[24];
  backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
}

const bool probes_installed = [] {
  struct sigaction action {};
  action.sa_sigaction = on_segfault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  sigaction(SIGSEGV, &action, nullptr);
  if (getenv("SIM_CUDA_STATS")) atexit(print_counters);
  return true;
}();
} // namespace

extern "C" {
size_t simcuda_counter(const char *name) noexcept { return *named_counters().at(name); }

void simcuda_reset_counters() noexcept {
  for (auto [name, value] : named_counters()) *value = 0;
}

// The most bytes that tensors have had on `card` since the last call.
size_t simcuda_take_peak(size_t card) noexcept {
  if (!started) return 0;
  size_t peak = card_allocator().getDeviceStats(card).allocated_bytes[0].peak;
  card_allocator().resetPeakStats(card);
  return peak;
}

bool simcuda_has_context(size_t card) noexcept { return has_context(card); }

// Makes the stream of this number the calling thread's current one on `card`.
void simcuda_use_stream(size_t card, size_t stream) noexcept { current_streams[resolve(card)] = stream; }

// `Tensor::record_stream`, which tch lacks, with the calling thread's current stream.
void simcuda_record_stream(const at::Tensor *tensor) noexcept {
  tensor->record_stream(c10::Stream(c10::Stream::UNSAFE, tensor->device(), current_streams[tensor->get_device()]));
}
}
} // namespace sim
