// Copies and runs calls that have been recorded.
#include "call.h"
#include "bridge.h"

#include <ATen/ops/empty_strided.h>

// A copy of `call`, with each tensor as `change` leaves it. A number that libtorch has wrapped is no tensor here.
template <typename Change> static Call changed(const Call &call, Change change) {
  Call copy = call;
  for (size_t i = 0; i < copy.arguments.size(); ++i) {
    const c10::AliasInfo *alias = call.op.schema().arguments()[i].alias_info();
    auto one = [&](const c10::IValue &value) -> c10::IValue {
      if (!value.isTensor()) return value;
      at::Tensor tensor = value.toTensor();
      if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) change(tensor, alias && alias->isWrite());
      return tensor;
    };
    c10::IValue &argument = copy.arguments[i];
    if (!argument.isList()) {
      argument = one(argument);
      continue;
    }
    c10::List<c10::IValue> list = argument.toList().copy();
    for (size_t item = 0; item < list.size(); ++item) list.set(item, one(list.get(item)));
    argument = list;
  }
  return copy;
}

extern "C" char *tt_map_call(const Call *call, char *(*map)(void *, at::Tensor *, bool), void *context, Call **out) {
  return guarded([&] {
    *out = new Call(changed(*call, [&](at::Tensor &tensor, bool written) { rethrow(map(context, &tensor, written)); }));
  });
}

extern "C" void tt_free_call(Call *call) noexcept { delete call; }

// The same call on meta tensors, which have only shapes. It must concern the host alone.
static Call on_meta(const Call &call) {
  Call copy = changed(call, [](at::Tensor &tensor, bool) {
    TORCH_CHECK(tensor.is_cpu() && tensor.layout() == c10::kStrided);
    tensor = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
  });
  for (size_t i = 0; i < copy.arguments.size(); ++i) {
    c10::IValue &argument = copy.arguments[i];
    TORCH_CHECK(!argument.isGenerator() && (!argument.isDevice() || argument.toDevice().is_cpu()));
    if (argument.isDevice() || call.op.schema().arguments()[i].name() == "device") argument = c10::Device(c10::kMeta);
  }
  return copy;
}

// The call gives one tensor.
extern "C" char *tt_run_call(const Call *call, bool shapes_only, at::Tensor **out) {
  return guarded([&] {
    Call own = shapes_only ? on_meta(*call) : *call;
    own.op.callBoxed(own.arguments);
    *out = new at::Tensor(own.arguments.at(0).toTensor());
  });
}
