// Asks libtorch about its back ends, and empties their caching allocators.
#include "bridge.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <dlfcn.h>

using c10::DeviceType;

// `sys::backend::Presence`.
struct Presence {
  bool loaded;
  bool rocm;
  int64_t devices;
};
static_assert(sizeof(Presence) == 16 && offsetof(Presence, rocm) == 1 && offsetof(Presence, devices) == 8);

// `sys::backend::DeviceMemory`.
struct Memory {
  uint64_t free;
  uint64_t total;
  uint64_t allocated;
  uint64_t reserved;
};
static_assert(sizeof(Memory) == 32 && offsetof(Memory, total) == 8 && offsetof(Memory, reserved) == 24);

extern "C" const char *tt_libtorch_version() noexcept { return TORCH_VERSION; }

// The file that the loader took libtorch from, or null.
extern "C" const char *tt_libtorch_file() noexcept {
  Dl_info info;
  return dladdr(reinterpret_cast<void *>(&at::detail::getCUDAHooks), &info) ? info.dli_fname : nullptr;
}

// A back end's library registers its device guard as it is loaded.
extern "C" char *tt_backend_presence(DeviceType type, Presence *presence) {
  return guarded([&] {
    *presence = {c10::impl::hasDeviceGuardImpl(type), false, 0};
    if (!presence->loaded) return;
    if (type == DeviceType::CUDA) presence->rocm = at::detail::getCUDAHooks().hasROCM();
    if (type == DeviceType::MPS && !at::detail::getMPSHooks().hasMPS()) return;
    presence->devices = c10::impl::getDeviceGuardImpl(type)->deviceCount();
  });
}

// Counting devices swallows the driver's error; starting the back end throws it.
extern "C" char *tt_cuda_start() {
  return guarded([] { at::detail::getCUDAHooks().init(); });
}

extern "C" char *tt_device_memory(RawDevice raw, Memory *memory) {
  return guarded([&] {
    c10::Device device = raw;
    if (device.is_mps()) {
      const auto &mps = at::detail::getMPSHooks();
      uint64_t total = mps.getRecommendedMaxMemory(), reserved = mps.getDriverAllocatedMemory();
      *memory = {total - std::min(total, reserved), total, mps.getCurrentAllocatedMemory(), reserved};
      return;
    }
    c10::DeviceAllocator *allocator = c10::getDeviceAllocator(device.type());
    auto [free, total] = allocator->getMemoryInfo(device.index());
    *memory = {free, total, 0, 0};
    if (!allocator->initialized()) return;
    auto stats = allocator->getDeviceStats(device.index());
    auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    memory->allocated = stats.allocated_bytes[all].current;
    memory->reserved = stats.reserved_bytes[all].current;
  });
}

extern "C" char *tt_empty_cache() {
  return guarded([] {
    if (at::detail::getMPSHooks().hasMPS()) at::detail::getMPSHooks().emptyCache();
    if (!c10::impl::hasDeviceGuardImpl(DeviceType::CUDA)) return;
    c10::DeviceAllocator *allocator = c10::getDeviceAllocator(DeviceType::CUDA);
    if (!allocator->initialized()) return;
    allocator->emptyCache();
    if (auto *pinned = at::getHostAllocator(DeviceType::CUDA)) pinned->empty_cache();
  });
}
