// A value of Rust's that a tensor carries for all its handles. It sits where autograd keeps the hook that
// it calls after adding to the tensor's gradient.
#pragma once

#include "bridge.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

struct Note final : torch::autograd::PostAccumulateGradHook {
  // It may rebind the gradient, and returns null or a `malloc`ed message.
  using OnGradient = char *(*)(const void *value, at::Tensor *gradient);
  using Release = void (*)(const void *value);

  const void *value;
  OnGradient on_gradient;
  Release release;

  Note(const void *value, OnGradient on_gradient, Release release)
      : value(value), on_gradient(on_gradient), release(release) {}
  ~Note() override { release(value); }
  void operator()(const at::Tensor &tensor) override { rethrow(on_gradient(value, &tensor.mutable_grad())); }

  // Null if there is none. The caller holds `meta`'s mutex.
  static const void *value_in(const torch::autograd::AutogradMeta &meta) {
    // Every inspection comes here, and a `dynamic_cast` would take as long as the rest of it.
    const auto *hook = meta.post_acc_grad_hooks_.get();
    return hook && typeid(*hook) == typeid(Note) ? static_cast<const Note *>(hook)->value : nullptr;
  }
};
