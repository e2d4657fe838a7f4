// A card's random generator.
#pragma once

#include "process.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

namespace sim {
// A seed and an offset, like CUDA's. One seed gives the same numbers on every card, and others than on the CPU.
class Generator final : public c10::GeneratorImpl {
  struct State {
    uint64_t seed, offset;
  } state{c10::default_rng_seed_val, 0};

public:
  explicit Generator(DeviceIndex card) : GeneratorImpl({kCUDA, card}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The seed of the CPU generator that the next kernel draws from.
  uint64_t next_kernel_seed() {
    std::scoped_lock held(mutex_);
    state.offset += 4;
    return std::hash<std::string_view>()({reinterpret_cast<char *>(&state), sizeof state});
  }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }

  void set_state(const c10::TensorImpl &bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  Generator *clone_impl() const override {
    auto *copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }
};
} // namespace sim
