// What CUDA's kernels refuse and the CPU's accept.
#include "arguments.h"

#include <ATen/native/ForeachUtils.h>

namespace sim {
// Host tensors may be indices, and 0-dim inputs of the operators that do their own checking.
static void check_devices(const OperatorHandle &op, c10::ArrayRef<IValue> arguments, Device card) {
  // The build script lists these from libtorch's own table of operators.
  static const auto &checked = *new Names{
#include "device_checked.inc"
  };
  bool strict = checked.contains(full_name(op));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument &argument = op.schema().arguments()[i];
    for (const Tensor &tensor : tensors_in(arguments[i])) {
      bool scalar = tensor.dim() == 0 && !is_written(argument) && (tensor.is_cpu() || base_name(op) == "fill_");
      bool index = tensor.is_cpu() && arguments[i].isOptionalTensorList();
      TORCH_CHECK(tensor.device() == card || (!strict && (scalar || index)),
                  "Expected all tensors to be on the same device, but found at least two devices, ", card, " and ",
                  tensor.device(), "! (argument `", argument.name(), "` of ", full_name(op), ")");
    }
  }
}

static void check_product(std::string_view name, const Tensor &first) {
  TORCH_CHECK_NOT_IMPLEMENTED(first.is_sparse() || !isIntegralType(first.scalar_type(), true), '"', name,
                              "_cuda\" not implemented for '", first.scalar_type(), "'");
}

static void check_fused_step(const OperatorHandle &op, c10::ArrayRef<IValue> arguments) {
  std::string_view name = base_name(op);
  auto named = [&](const char *key) { return arguments[*op.schema().argumentIndexWithName(key)]; };
  bool sgd = name == "_fused_sgd_";
  size_t columns = sgd ? 3 - arguments[2].toListRef().empty() : 4 + named("amsgrad").toBool();
  std::vector<std::vector<Tensor>> lists;
  for (size_t i = 0; i < columns; ++i) lists.push_back(arguments[i].toTensorVector());
  for (auto &list : lists)
    TORCH_CHECK(!list.empty() && list.size() == lists[0].size(), name, ": the lists differ in length");
  TORCH_CHECK(at::native::check_fast_path_restrictions(std::vector<at::TensorList>(lists.begin(), lists.end())), name,
              ": params, grads and state must have same dtype, device, and layout");
  TORCH_CHECK(lists[0][0].is_floating_point(), name, " not implemented for '", lists[0][0].scalar_type(), "'");
  if (sgd) {
    double momentum = named("momentum").toDouble();
    TORCH_CHECK(columns == 3 ? momentum > 0 : momentum == 0, name, ": there must be buffers just if momentum is positive");
    return;
  }
  std::vector<Tensor> steps = named("state_steps").toTensorVector();
  TORCH_CHECK(steps.size() == lists[0].size(), name, ": each parameter needs a step");
  for (const Tensor &step : steps)
    TORCH_CHECK(step.is_cuda() && step.scalar_type() == at::kFloat, name, " reads steps as floats on the device");
}

void check_like_cuda(const OperatorHandle &op, c10::ArrayRef<IValue> arguments, Device card) {
  static const auto &products =
      *new Names{"mm", "bmm", "addmm", "addmm_", "addbmm", "baddbmm", "addmv", "addmv_", "dot", "vdot", "convolution"};
  static const auto &fused_steps = *new Names{"_fused_adam_", "_fused_adamw_", "_fused_sgd_"};
  check_devices(op, arguments, card);
  if (products.contains(base_name(op))) check_product(base_name(op), arguments[0].toTensor());
  if (fused_steps.contains(base_name(op))) check_fused_step(op, arguments);
}
} // namespace sim
