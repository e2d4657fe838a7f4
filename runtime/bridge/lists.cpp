// Operations on many tensors of one dtype and device, which on a card take a few kernels in all.
#include "bridge.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

static std::vector<at::Tensor> list(const at::Tensor *const *tensors, size_t count) {
  std::vector<at::Tensor> all;
  all.reserve(count);
  for (size_t i = 0; i < count; ++i) all.push_back(*tensors[i]);
  return all;
}

// A vector of their norms, computed in `type` unless that is negative.
extern "C" char *tt_norms(const at::Tensor *const *tensors, size_t count, double order, int8_t type, at::Tensor **out) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    auto dtype = type < 0 ? std::nullopt : std::optional(static_cast<at::ScalarType>(type));
    *out = new at::Tensor(at::stack(at::_foreach_norm(list(tensors, count), order, dtype)));
  });
}

extern "C" char *tt_scale(const at::Tensor *const *tensors, size_t count, double factor) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    at::_foreach_mul_(list(tensors, count), factor);
  });
}

extern "C" char *tt_lerp(const at::Tensor *const *tensors, const at::Tensor *const *ends, size_t count, double weight) {
  return guarded([&] {
    at::NoGradGuard no_grad;
    at::_foreach_lerp_(list(tensors, count), list(ends, count), weight);
  });
}
