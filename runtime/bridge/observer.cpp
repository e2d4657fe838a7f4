// Tells Rust about each operation of a thread, before it runs.
#include "bridge.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

// `storages` are those of the arguments, but for one that the operation only makes a view of.
using Observer = void (*)(const char *name, bool random, const void *const *storages, size_t count);

// libtorch keeps this key for libraries outside it, and gives it no kernel.
constexpr c10::DispatchKey KEY = c10::DispatchKey::DeferredInit;

static thread_local Observer observer = nullptr;

static void observe(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
  if (observer) {
    c10::SmallVector<const void *, 8> storages;
    auto note = [&](const c10::IValue &value) {
      if (value.isTensor() && value.toTensor().has_storage()) {
        storages.push_back(value.toTensor().storage().unsafeGetStorageImpl());
      }
    };
    const auto &arguments = op.schema().arguments();
    auto value = stack->end() - arguments.size();
    for (const c10::Argument &argument : arguments) {
      // Where a view such as `reshape` has to copy, it does so by another operation.
      if (!argument.alias_info() || argument.alias_info()->isWrite()) {
        note(*value);
        if (value->isList()) std::ranges::for_each(value->toListRef(), note);
      }
      ++value;
    }
    observer(op.schema().name().c_str(), op.hasTag(at::Tag::nondeterministic_seeded), storages.data(), storages.size());
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, KEY), stack);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&observe>()); }

// Sets or removes this thread's observer, and returns the one that it had.
extern "C" Observer tt_swap_observer(Observer next) noexcept {
  c10::impl::tls_set_dispatch_key_included(KEY, next != nullptr);
  return std::exchange(observer, next);
}
