// Gives CUDA a kernel for each operator that the CPU has one for.
#include "arguments.h"
#include "memory.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace sim {
namespace {
constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

c10::DeviceGuard allocating_on(std::optional<Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(kCUDA);
  return c10::DeviceGuard(device.value_or(kCUDA));
}

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  auto guard = allocating_on(device, pinned);
  return at::detail::empty_generic(sizes, &card_allocator(), CUDA_KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool> pinned) {
  auto guard = allocating_on(device, pinned);
  return at::detail::empty_strided_generic(sizes, strides, &card_allocator(), CUDA_KEYS, c10::dtype_or_default(type));
}

void record_stream(Tensor &tensor, c10::Stream stream) {
  card_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

// A boxed fallback would lose to composite kernels, so each operator is registered by name.
void register_kernels(torch::Library &library, c10::DispatchKey host) {
  const Names written_by_hand{"empty", "empty_strided", "_efficientzerotensor", "_fused_sdp_choice"};
  const Names views{"as_strided",      "view",      "_reshape_alias", "unfold",        "view_as_real",
                    "view_as_complex", "is_set_to", "set_",           "native_dropout"};
  // These are composite, but would choose kernels that only CUDA has.
  const Names choosers{"convolution", "_convolution", "convolution_backward"};
  // The other sparse kernels are made of dense operators.
  const Names sparse_loops{"add",         "mul",       "bmm",          "addmm",           "addmm_",
                           "hspmm",       "sspaddmm",  "index_select", "_sparse_softmax", "_sparse_log_softmax",
                           "sparse_mask", "_coalesce", "_sparse_sparse_matmul",           "_sparse_sum_backward"};
  bool dense = host == c10::DispatchKey::CPU;
  for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    std::string_view base = base_name(*op);
    bool wanted = op->hasKernelForDispatchKey(host) || (dense && choosers.contains(base) && name.overload_name.empty());
    if (!wanted || (dense && written_by_hand.contains(base))) continue;
    bool forwarded = dense ? views.contains(base) && full_name(*op) != "set_" : !sparse_loops.contains(base);
    library.impl(toString(name).c_str(), forwarded ? torch::CppFunction::makeFromBoxedFunction<&forward>()
                                                   : torch::CppFunction::makeFromBoxedFunction<&launch>());
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("record_stream", &record_stream);
  register_kernels(library, c10::DispatchKey::CPU);
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) { register_kernels(library, c10::DispatchKey::SparseCPU); }
} // namespace
} // namespace sim
