// Operators, and the tensors among their arguments.
#pragma once

#include "process.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

namespace sim {
using at::Tensor;
using c10::IValue, c10::OperatorHandle;
using Names = std::set<std::string_view>;

// As `add`, and as `add.Tensor`.
inline std::string_view base_name(const OperatorHandle &op) {
  return std::string_view(op.operator_name().name).substr(strlen("aten::"));
}
inline std::string full_name(const OperatorHandle &op) { return toString(op.operator_name()).substr(strlen("aten::")); }

inline bool is_written(const c10::Argument &argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// `value`, with `change` applied to each tensor in it.
template <typename Change> IValue map_tensors(const IValue &value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue &item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// The defined tensors in `values`, in order.
inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue &value : values) map_tensors(value, [&](const Tensor &t) { return tensors.emplace_back(t); });
  return tensors;
}

// The card that a call runs on.
inline Device card_of(c10::ArrayRef<IValue> arguments) {
  for (const IValue &value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) return {kCUDA, resolve(value.toDevice().index())};
    for (const Tensor &tensor : tensors_in(value))
      if (tensor.is_cuda()) return tensor.device();
  }
  return {kCUDA, resolve(-1)};
}

// Throws what CUDA's kernel would, where the CPU's accepts the call.
void check_like_cuda(const OperatorHandle &op, c10::ArrayRef<IValue> arguments, Device card);

// The two kinds of kernel. The first runs the CPU's on the card's bytes, in stream order. The second is
// for those that touch no elements themselves, and so serve any device.
void launch(const OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack);
void forward(const OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack);
} // namespace sim
