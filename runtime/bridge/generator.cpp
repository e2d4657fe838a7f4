// A device's default random generator, which tch can seed only together with all the others.
#include "bridge.h"

#include <ATen/Context.h>

extern "C" char *tt_generator_reseed(RawDevice device, uint64_t seed, at::Tensor **old_state) {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    std::scoped_lock lock(generator.mutex());
    at::Tensor state = generator.get_state();
    generator.set_current_seed(seed);
    *old_state = new at::Tensor(std::move(state));
  });
}

extern "C" char *tt_generator_restore(RawDevice device, const at::Tensor *state) {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    std::scoped_lock lock(generator.mutex());
    generator.set_state(*state);
  });
}
