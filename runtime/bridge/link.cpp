// An autograd node for copies that were made outside autograd. Rust copies the gradients back.
#include "bridge.h"

#include <torch/csrc/autograd/custom_function.h>

#include <cstdlib>
#include <memory>

using torch::autograd::AutogradContext, torch::autograd::variable_list;

// Rebinds each gradient to one with the device and dtype of `like`. Returns null or a `malloc`ed message.
using Backward = char *(*)(at::Tensor *const *gradients, size_t count, at::Tensor *like);

// Autograd passes over an argument that is no tensor and no list of them.
struct Copies {
  variable_list tensors;
  Backward backward;
};

struct CopyOfOriginals : torch::autograd::Function<CopyOfOriginals> {
  static variable_list forward(AutogradContext *context, at::TensorList originals, const Copies *copies) {
    // A weight that the loss does not use must get no gradient, and not one of zeros.
    context->set_materialize_grads(false);
    context->saved_data["like"] = at::empty({0}, originals[0].options().layout(at::kStrided));
    context->saved_data["backward"] = reinterpret_cast<int64_t>(copies->backward);
    return copies->tensors;
  }

  static variable_list backward(AutogradContext *context, variable_list gradients) {
    std::vector<at::Tensor *> defined;
    for (at::Tensor &gradient : gradients) {
      if (gradient.defined()) defined.push_back(&gradient);
    }
    if (!defined.empty()) {
      at::Tensor like = context->saved_data["like"].toTensor();
      auto convert = reinterpret_cast<Backward>(context->saved_data["backward"].toInt());
      std::unique_ptr<char, void (*)(void *)> failure(convert(defined.data(), defined.size(), &like), std::free);
      TORCH_CHECK(!failure, failure.get());
    }
    gradients.emplace_back();
    return gradients;
  }
};

// Gives each of `copies`, which have no history and are no views, the node as its history.
extern "C" char *tt_link(const at::Tensor *const *originals, const at::Tensor *const *copies, size_t count,
                         Backward backward) {
  return guarded([&] {
    variable_list inputs;
    Copies outputs{{}, backward};
    for (size_t i = 0; i < count; ++i) {
      inputs.push_back(*originals[i]);
      outputs.tensors.push_back(*copies[i]);
    }
    variable_list linked = CopyOfOriginals::apply(at::TensorList(inputs), &outputs);
    for (size_t i = 0; i < count; ++i) TORCH_CHECK(linked[i].is_same(*copies[i]), "autograd made a copy of its own");
  });
}

extern "C" void tt_rebind(at::Tensor *handle, const at::Tensor *tensor) noexcept { *handle = *tensor; }
