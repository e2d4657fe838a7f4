// The norms of many tensors, which on a card take a few kernels in all.
#include "bridge.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

// A vector of the largest magnitude in each of `count` tensors, which have one dtype and one device.
extern "C" char *tt_largest_magnitudes(const at::Tensor *const *tensors, size_t count, at::Tensor **out) {
  return guarded([&] {
    std::vector<at::Tensor> list;
    for (size_t i = 0; i < count; ++i) list.push_back(tensors[i]->tensor_data());
    *out = new at::Tensor(at::stack(at::_foreach_norm(list, std::numeric_limits<double>::infinity())));
  });
}
