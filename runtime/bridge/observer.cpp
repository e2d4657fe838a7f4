// Tells Rust about each operation of a thread before it runs, and lets Rust answer in its place.
#include "bridge.h"
#include "call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

// `storages` are those of the arguments, but for one that the operation only makes a view of.
using Observer = void (*)(const char *name, bool random, const void *const *storages, size_t count);

// libtorch keeps this key for libraries outside it, and gives it no kernel.
constexpr c10::DispatchKey KEY = c10::DispatchKey::DeferredInit;

// It leaves `result` undefined to have the call run.
using Recorder = char *(*)(const Call *call, bool random, bool gives_one_tensor, at::Tensor *result);

static thread_local Observer observer = nullptr;
static thread_local Recorder recorder = nullptr;

// Whether the recorder has put a result in the place of the arguments. It is shown no call that makes a view.
static bool record(const c10::OperatorHandle &op, torch::jit::Stack &stack) {
  const auto &results = op.schema().returns();
  auto is_view = [](const c10::Argument &result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  if (std::ranges::any_of(results, is_view) || op.hasTag(at::Tag::inplace_view)) return false;
  Call call{op, torch::jit::last(stack, op.schema().arguments().size()).vec()};
  at::Tensor result;
  c10::impl::ExcludeDispatchKeyGuard unobserved(KEY);
  bool gives_one_tensor = results.size() == 1 && results[0].type()->kind() == c10::TypeKind::TensorType;
  rethrow(recorder(&call, op.hasTag(at::Tag::nondeterministic_seeded), gives_one_tensor, &result));
  if (!result.defined()) return false;
  torch::jit::drop(stack, call.arguments.size());
  stack.emplace_back(std::move(result));
  return true;
}

static void observe(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
  if (recorder && record(op, *stack)) return;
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
  c10::impl::tls_set_dispatch_key_included(KEY, next || recorder);
  return std::exchange(observer, next);
}

extern "C" Recorder tt_swap_recorder(Recorder next) noexcept {
  c10::impl::tls_set_dispatch_key_included(KEY, next || observer);
  return std::exchange(recorder, next);
}
