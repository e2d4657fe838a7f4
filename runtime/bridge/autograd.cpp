// The autograd state that tch cannot write, or cannot read safely.
#include "bridge.h"
#include "note.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>

using torch::autograd::AutogradMeta, torch::autograd::Node;

// Reaches a node's protected mutex.
struct NodeMutex : Node {
  static std::mutex &of(Node &node) { return node.*&NodeMutex::mutex_; }
};

// The gradient's slot has no lock of its own. A backward pass writes it under the mutex of the tensor's
// accumulator, and the tensor's mutex keeps one from being made meanwhile.
template <typename Use> static void with_gradient(const at::Tensor &tensor, Use use) {
  AutogradMeta *meta = torch::autograd::impl::get_autograd_meta(tensor);
  TORCH_CHECK(meta, "the tensor takes no gradient");
  std::scoped_lock no_new_accumulator(meta->mutex_);
  auto accumulator = meta->grad_accumulator_.lock();
  auto no_backward = accumulator ? std::unique_lock(NodeMutex::of(*accumulator)) : std::unique_lock<std::mutex>();
  use(meta->grad_);
}

// A backward pass swaps the parts of a sparse gradient, so that one gets a handle of its own.
extern "C" char *tt_gradient(const at::Tensor *tensor, at::Tensor **out) {
  return guarded([&] {
    with_gradient(*tensor, [&](const at::Tensor &gradient) {
      *out = new at::Tensor(gradient.defined() && gradient.is_sparse() ? gradient.tensor_data() : gradient);
    });
  });
}

// A null `gradient` removes the one that is there.
extern "C" char *tt_set_gradient(const at::Tensor *tensor, const at::Tensor *gradient) {
  return guarded([&] {
    at::Tensor other = gradient ? *gradient : at::Tensor();
    torch::autograd::impl::materialize_autograd_meta(*tensor);
    with_gradient(*tensor, [&](at::Tensor &slot) { std::swap(slot, other); });
  });
}

// Gives the tensor a note that owns `value`, unless it has one. `held` is the value that it then carries.
extern "C" char *tt_attach_note(const at::Tensor *tensor, const void *value, Note::OnGradient on_gradient,
                                Note::Release release, const void **held) {
  return guarded([&] {
    auto note = std::make_unique<Note>(value, on_gradient, release);
    AutogradMeta *meta = torch::autograd::impl::materialize_autograd_meta(*tensor);
    std::scoped_lock lock(meta->mutex_);
    if (!meta->post_acc_grad_hooks_) meta->post_acc_grad_hooks_ = std::move(note);
    *held = Note::value_in(*meta);
    TORCH_CHECK(*held, "the tensor has another library's hook on its gradient");
  });
}

extern "C" char *tt_bump_version(const at::Tensor *tensor) {
  return guarded([&] { tensor->unsafeGetTensorImpl()->bump_version(); });
}

extern "C" c10::InferenceMode *tt_enter_inference_mode(bool on) noexcept { return new c10::InferenceMode(on); }

extern "C" void tt_leave_inference_mode(c10::InferenceMode *mode) noexcept { delete mode; }
