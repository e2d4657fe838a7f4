// Random generators: a device's default one, which tch can seed only together with all the others, and
// generators that one thread has to itself.
#include "bridge.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

// A dispatch key that libtorch leaves to other generators than its own.
constexpr auto OWN_RANDOM = c10::DispatchKey::CustomRNGKeyId;

// While one lives, its thread's random kernels draw from generators that start from `seed`: on the host, and
// on other devices if `cards` is set.
struct OwnGenerators {
  static inline thread_local OwnGenerators *current;

  uint64_t seed;
  bool cards;
  std::unordered_map<c10::Device, at::Generator> generators;
  OwnGenerators *outer = std::exchange(current, this);
  c10::impl::IncludeDispatchKeyGuard intercepting{OWN_RANDOM};

  ~OwnGenerators() { current = outer; }

  at::Generator of(c10::Device device) {
    if (!cards && !device.is_cpu()) return at::globalContext().defaultGenerator(device);
    at::Generator &generator = generators[device];
    if (!generator.defined()) {
      generator = at::globalContext().defaultGenerator(device).clone();
      generator.set_current_seed(seed);
    }
    return generator;
  }
};

// Gives the call the thread's generator if it has none.
static void draw_from_own(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
  c10::IValue *end = stack->data() + stack->size(), *arguments = end - op.schema().arguments().size();
  c10::IValue &generator = arguments[*op.schema().argumentIndexWithName("generator")];
  c10::IValue *tensor = std::find_if(arguments, end, std::mem_fn(&c10::IValue::isTensor));
  // An operator with no tensor makes one, and calls another to fill it.
  if (OwnGenerators::current && generator.isNone() && tensor != end && !tensor->toTensor().is_meta())
    generator = OwnGenerators::current->of(tensor->toTensor().device());
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, OWN_RANDOM), stack);
}

static bool intercept_random_operators() {
  // Kept for good, since a thread may still draw while the process exits.
  static torch::Library *volatile others, *volatile random;
  others = new torch::Library(torch::Library::IMPL, "_", OWN_RANDOM, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFallthrough());
  random = new torch::Library(torch::Library::IMPL, "aten", OWN_RANDOM, __FILE__, __LINE__);
  for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && op->schema().argumentIndexWithName("generator"))
      random->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&draw_from_own>());
  }
  return true;
}

// Calls `work` while this thread has generators of its own.
extern "C" char *tt_with_own_generators(uint64_t seed, bool cards, void (*work)(void *), void *context) {
  return guarded([&] {
    [[maybe_unused]] static bool once = intercept_random_operators();
    OwnGenerators own{seed, cards};
    work(context);
  });
}

extern "C" bool tt_owns_card_generators() noexcept { return OwnGenerators::current && OwnGenerators::current->cards; }

// Returns false if this thread has none.
extern "C" bool tt_seed_own_generators(uint64_t seed) noexcept {
  if (!OwnGenerators::current) return false;
  OwnGenerators::current->seed = seed;
  OwnGenerators::current->generators.clear();
  return true;
}

// Uses the generator that this thread draws from on `device`, or the device's `shared` one.
template <typename Use> static char *with_generator(RawDevice device, bool shared, Use use) {
  return guarded([&] {
    OwnGenerators *own = shared ? nullptr : OwnGenerators::current;
    at::Generator generator = own ? own->of(device) : at::globalContext().defaultGenerator(device);
    std::scoped_lock lock(generator.mutex());
    use(generator);
  });
}

extern "C" char *tt_generator_seed(RawDevice device, uint64_t *seed) {
  return with_generator(device, false, [&](at::Generator &generator) { *seed = generator.current_seed(); });
}

extern "C" char *tt_generator_set_seed(RawDevice device, bool shared, uint64_t seed) {
  return with_generator(device, shared, [&](at::Generator &generator) { generator.set_current_seed(seed); });
}

extern "C" char *tt_generator_state(RawDevice device, bool shared, at::Tensor **out) {
  return with_generator(device, shared, [&](at::Generator &generator) { *out = new at::Tensor(generator.get_state()); });
}

extern "C" char *tt_generator_set_state(RawDevice device, bool shared, const at::Tensor *state) {
  return with_generator(device, shared, [&](at::Generator &generator) { generator.set_state(*state); });
}
