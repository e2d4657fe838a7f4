// A card's memory, and the page-locked host memory that copies use.
#pragma once

#include "streams.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace sim {
// A card's address is the address of its bytes on the host, moved to the kernel's half of the address
// space. So host code that follows it crashes, and system calls refuse it.
constexpr uintptr_t CARD_HALF = 0xffff800000000000;

inline char *card_address(void *bytes) { return reinterpret_cast<char *>(uintptr_t(bytes) | CARD_HALF); }
inline char *host_address(const void *address) { return reinterpret_cast<char *>(uintptr_t(address) & ~CARD_HALF); }

// All bits set: NaN in every floating-point type, and -1 in the signed integers.
inline char *poison(void *bytes, size_t size) { return static_cast<char *>(memset(bytes, 0xff, size)); }

// The entry of `map` whose key is at or before `address`, or null.
template <typename Map> auto *entry_at(Map &map, const void *address) {
  auto next = map.upper_bound(uintptr_t(address));
  return next == map.begin() ? nullptr : &*std::prev(next);
}

c10::DeviceAllocator &card_allocator();
at::HostAllocator &pinned_allocator();

// Whether libtorch has started its CUDA back end.
inline std::atomic<bool> started;

// Whether the `size` bytes at `address` lie in one allocated block of `card`.
bool is_live(DeviceIndex card, const void *address, size_t size);

// Throws unless all of `storage` is allocated memory of its card.
void expect_live(const c10::Storage &storage);

// A share in the pinned block around `address`, or null. A queued copy holds one.
std::shared_ptr<char> pinned_block(const void *address);
} // namespace sim
