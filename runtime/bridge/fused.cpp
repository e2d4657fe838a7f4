// libtorch's fused optimizer kernels.
#include "bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>

// `sys::fused::Hyperparameters`.
struct Hyperparameters {
  double lr, weight_decay, beta1, beta2, eps, momentum, dampening;
  enum : uint8_t { Sgd, Adam, AdamW } method;
  bool nesterov;
};
static_assert(sizeof(Hyperparameters) == 64 && offsetof(Hyperparameters, beta1) == 16 && offsetof(Hyperparameters, eps) == 32 &&
              offsetof(Hyperparameters, dampening) == 48 && offsetof(Hyperparameters, method) == 56 && offsetof(Hyperparameters, nesterov) == 57);

// `sys::fused::KernelOperands`: a parameter, its gradient and up to two tensors of state.
struct KernelOperands {
  c10::TensorImpl *tensors[4];
  size_t elements;
};
static_assert(sizeof(KernelOperands) == 40 && offsetof(KernelOperands, elements) == 32);

// Takes step number `step`, counted from 1. `counter` holds that number on the rows' device.
extern "C" char *tt_fused_step(const Hyperparameters *rule, int64_t step, const at::Tensor *counter, const KernelOperands *rows,
                               size_t count) {
  return guarded([&] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    std::vector<at::Tensor> lists[4];
    for (size_t column = 0; column < 4 && rows[0].tensors[column]; ++column) {
      lists[column].reserve(count);
      for (size_t i = 0; i < count; ++i) {
        const c10::TensorImpl &tensor = *rows[i].tensors[column], &first = *rows[0].tensors[0];
        TORCH_CHECK(size_t(tensor.numel()) == rows[i].elements && tensor.is_contiguous() &&
                        tensor.dtype() == first.dtype() && tensor.device() == first.device(),
                    "a tensor changed its shape during the step");
        lists[column].emplace_back(
            c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(rows[i].tensors[column]));
      }
    }
    auto &[parameters, gradients, first, second] = lists;
    // The kernels leave version counters alone, so a stale graph would not notice them.
    for (const at::Tensor &parameter : parameters) parameter.unsafeGetTensorImpl()->bump_version();

    const Hyperparameters &r = *rule;
    if (r.method == Hyperparameters::Sgd) {
      return at::_fused_sgd_(parameters, gradients, first, r.weight_decay, r.momentum, r.lr, r.dampening,
                             r.nesterov, /*maximize=*/false, /*is_first_step=*/step == 1 && !first.empty());
    }
    std::vector<at::Tensor> steps(count, *counter);
    if (r.method == Hyperparameters::Adam) {
      return at::_fused_adam_(parameters, gradients, first, second, {}, steps, r.lr, r.beta1, r.beta2,
                              r.weight_decay, r.eps, /*amsgrad=*/false, /*maximize=*/false);
    }
    at::_fused_adamw_(parameters, gradients, first, second, {}, steps, r.lr, r.beta1, r.beta2, r.weight_decay,
                      r.eps, /*amsgrad=*/false, /*maximize=*/false);
  });
}
