// Page-locked host memory. A freed block is spoilt at once, unless a copy was recorded on it.
#include "memory.h"

#include <map>

namespace sim {
namespace {
struct PinnedBlock {
  size_t size;
  std::shared_ptr<char> bytes;
  bool recorded;
};

auto &pinned_blocks = *new std::map<uintptr_t, PinnedBlock>;
std::atomic<size_t> pinned_bytes;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, kCPU};
    // libtorch's pins through a card that has a context, or else through the current one.
    bool any_context = false;
    for (DeviceIndex card = 0; card < card_count(); ++card) any_context |= has_context(card);
    if (!any_context) start_context(-1);
    throw_if_failed();

    void *bytes = aligned_alloc(512, (size + 511) / 512 * 512);
    TORCH_CHECK(bytes, "CUDA error: out of memory");
    auto last_use = [size](char *bytes) {
      pinned_bytes -= size;
      free(bytes);
    };
    auto held = lock();
    pinned_blocks[uintptr_t(bytes)] = {size, {poison(bytes, size), last_use}, false};
    counters.pinned_total += size;
    counters.pinned_peak = std::max<size_t>(counters.pinned_peak, pinned_bytes += size);
    return {bytes, bytes, &release, kCPU};
  }

  static void release(void *bytes) {
    auto held = lock();
    PinnedBlock block = std::move(pinned_blocks.extract(uintptr_t(bytes)).mapped());
    // libtorch's records an event here, and so throws, from what is usually a destructor.
    if (block.recorded) return throw_if_failed();
    poison(bytes, block.size);
  }

  // Like libtorch's, it knows a block by its own storage or by its first byte.
  bool record_event(void *address, void *context, c10::Stream) override {
    auto held = lock();
    auto block = pinned_blocks.find(uintptr_t(context));
    if (block == pinned_blocks.end()) block = pinned_blocks.find(uintptr_t(address));
    if (block == pinned_blocks.end()) return false;
    return block->second.recorded = true;
  }

  void copy_data(void *to, const void *from, size_t size) const override { memcpy(to, from, size); }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
} // namespace

at::HostAllocator &pinned_allocator() {
  static auto &allocator = *new PinnedAllocator;
  return allocator;
}

std::shared_ptr<char> pinned_block(const void *address) {
  auto held = lock();
  auto *entry = entry_at(pinned_blocks, address);
  return entry && uintptr_t(address) < entry->first + entry->second.size ? entry->second.bytes : nullptr;
}
} // namespace sim
