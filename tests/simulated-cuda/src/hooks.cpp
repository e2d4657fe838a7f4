// The answers that libtorch's CPU library gets when it asks about CUDA.
#include "generator.h"
#include "memory.h"

#include <ATen/detail/CUDAHooksInterface.h>

namespace at::cuda {
// Programs refer to this so that the linker keeps the library.
int warp_size() { return 32; }
} // namespace at::cuda

namespace sim {
namespace {
struct CUDAHooks final : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}

  void init() const override {
    resolve(-1);
    started = true;
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return card_count() > 0; }
  bool hasCUDA() const override { return card_count() > 0; }
  int getNumGPUs() const override { return card_count(); }
  DeviceIndex deviceCount() const override { return card_count(); }
  DeviceIndex current_device() const override { return card_count() > 0 ? current_card : -1; }
  DeviceIndex getCurrentDevice() const override { return resolve(-1); }
  bool hasPrimaryContext(DeviceIndex card) const override { return has_context(card); }
  void deviceSynchronize(DeviceIndex card) const override {
    start_context(card);
    synchronize(card);
  }
  bool isPinnedPtr(const void *address) const override { return pinned_block(address) != nullptr; }
  c10::Allocator *getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  c10::Allocator *getCUDADeviceAllocator() const override { return &card_allocator(); }
  std::string showConfig() const override { return "  - Simulated CUDA\n"; }

  at::Generator getNewGenerator(DeviceIndex card) const override { return at::make_generator<Generator>(resolve(card)); }
  const at::Generator &getDefaultGenerator(DeviceIndex card) const override {
    static auto *generators = new at::Generator[MAX_CARDS];
    auto held = lock();
    at::Generator &generator = generators[resolve(card)];
    if (!generator.defined()) (generator = getNewGenerator(card)).seed();
    return generator;
  }
};
using at::CUDAHooksRegistry, at::RegistererCUDAHooksRegistry;
REGISTER_CUDA_HOOKS(CUDAHooks);

const bool allocators_installed = [] {
  c10::SetAllocator(kCUDA, &card_allocator());
  at::setHostAllocator(kCUDA, &pinned_allocator());
  return true;
}();
} // namespace
} // namespace sim
