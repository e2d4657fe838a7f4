// A device's default random generator, which tch can seed only together with all the others.
#include "bridge.h"

#include <ATen/Context.h>

template <typename Use> static char *with_generator(RawDevice device, Use use) {
  return guarded([&] {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    std::scoped_lock lock(generator.mutex());
    use(generator);
  });
}

extern "C" char *tt_generator_seed(RawDevice device, uint64_t *seed) {
  return with_generator(device, [&](at::Generator &generator) { *seed = generator.current_seed(); });
}

extern "C" char *tt_generator_set_seed(RawDevice device, uint64_t seed) {
  return with_generator(device, [&](at::Generator &generator) { generator.set_current_seed(seed); });
}

extern "C" char *tt_generator_state(RawDevice device, at::Tensor **out) {
  return with_generator(device, [&](at::Generator &generator) { *out = new at::Tensor(generator.get_state()); });
}

extern "C" char *tt_generator_set_state(RawDevice device, const at::Tensor *state) {
  return with_generator(device, [&](at::Generator &generator) { generator.set_state(*state); });
}
