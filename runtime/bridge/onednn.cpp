// oneDNN's product of ordinary host matrices, which libtorch registers for its compiler.
#include "bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

static std::optional<c10::OperatorHandle> linear() {
  static auto found = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return found;
}

extern "C" bool tt_has_onednn() noexcept { return linear().has_value(); }

// `x` times the transpose of `weight`, plus `bias` unless that is null. Autograd does not see it.
extern "C" char *tt_onednn_linear(const at::Tensor *x, const at::Tensor *weight, const at::Tensor *bias,
                                  at::Tensor **out) {
  return guarded([&] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    torch::jit::Stack stack{*x, *weight, bias ? c10::IValue(*bias) : c10::IValue(), "none",
                            c10::List<std::optional<at::Scalar>>(), ""};
    linear().value().callBoxed(stack);
    *out = new at::Tensor(stack.at(0).toTensor());
  });
}
