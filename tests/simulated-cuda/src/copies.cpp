// `copy_` and `_foreach_copy_`, with the streams and the extra memory that CUDA's use.
#include "mirror.h"

#include <ATen/TensorIterator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Copy.h>
#include <ATen/native/ForeachUtils.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace sim {
namespace {
// The copy itself, for a stream to run. `keep` is host memory that must last until then.
std::function<void()> copy_task(const Tensor &to, const Tensor &from, std::shared_ptr<char> keep = {}) {
  auto view = [&](const Tensor &tensor) { return tensor.is_cuda() || keep ? host_view(tensor) : tensor.tensor_data(); };
  return [to = view(to), from = view(from), keep]() mutable {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::native::copy_(to, from, false);
  };
}

// Only a run of bytes can cross between devices. For anything else libtorch makes temporaries, on
// a card too: the dtype changes on the source if the copy is to a card or does not block.
void copy_through_temporaries(const Tensor &to, const Tensor &from, bool non_blocking) {
  auto sent_type = to.is_cuda() || non_blocking ? to.scalar_type() : from.scalar_type();
  Tensor sent = from.to(sent_type).expand_as(to).contiguous();
  if (to.is_contiguous() && to.scalar_type() == sent_type) return void(to.copy_(sent, non_blocking));
  Tensor arrived = at::empty_like(to, to.options().dtype(sent_type), at::MemoryFormat::Contiguous);
  to.copy_(arrived.copy_(sent, non_blocking && to.is_cuda()));
}

// On the source's stream, with the target's held back on both sides.
void copy_between_cards(const Tensor &to, const Tensor &from) {
  Queue &source = current_queue(from.get_device()), &target = current_queue(to.get_device());
  auto held = lock();
  hold_until(source, end_of(target));
  enqueue(source, copy_task(to, from));
  hold_until(target, end_of(source));
}

void copy_with_host(const Tensor &to, const Tensor &from, bool non_blocking) {
  const Tensor &host = to.is_cpu() ? to : from, &card = to.is_cpu() ? from : to;
  Queue &queue = current_queue(card.get_device());
  auto pinned = pinned_block(host.const_data_ptr());
  // Pageable memory is read before the call returns.
  bool snapshot = non_blocking && !pinned && from.is_cpu();
  enqueue(queue, copy_task(to, snapshot ? from.clone() : from, pinned));
  if (!non_blocking) return synchronize(end_of(queue));
  c10::Stream stream(c10::Stream::UNSAFE, card.device(), current_streams[card.get_device()]);
  pinned_allocator().record_event(const_cast<void *>(host.const_data_ptr()), host.storage().data_ptr().get_context(),
                                  stream);
}

void copy(at::TensorIterator &iter, bool non_blocking) {
  const Tensor &to = iter.tensor(0), &from = iter.tensor(1);
  throw_if_failed();
  bool local = to.device() == from.device();
  if (!local && !(iter.is_contiguous() && to.dtype() == from.dtype()))
    return copy_through_temporaries(to, from, non_blocking);

  Traffic &traffic = local           ? counters.local
                     : to.is_cpu()   ? counters.downloads
                     : from.is_cpu() ? counters.uploads
                                     : counters.peer;
  ++traffic.count;
  traffic.bytes += to.nbytes();
  if (trace_level() > 1)
    std::cerr << c10::str("simcuda: copy ", from.device(), " to ", to.device(), ", ", to.nbytes(), " bytes\n");

  if (local) return enqueue(current_queue(to.get_device()), copy_task(to, from));
  if (to.is_cuda() && from.is_cuda()) return copy_between_cards(to, from);
  copy_with_host(to, from, non_blocking);
}

// One kernel if each list has one dtype, and each pair is dense, alike and on one card. Else a copy for each.
void copy_lists(at::TensorList to, at::TensorList from, bool non_blocking) {
  at::native::check_foreach_api_restrictions(to, from);
  auto one_dtype = [](at::TensorList list) {
    return std::ranges::all_of(list, [&](const Tensor &tensor) { return tensor.dtype() == list[0].dtype(); });
  };
  if (!(one_dtype(to) && one_dtype(from) && at::native::_check_tensors_share_device_and_dtype({to, from}, true) &&
        at::native::_check_tensors_share_sizes_and_strides({to, from}))) {
    for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i], non_blocking);
    return;
  }
  throw_if_failed();
  TORCH_CHECK_NOT_IMPLEMENTED(to[0].scalar_type() != at::kComplexHalf,
                              "\"foreach_tensor_copy\" not implemented for 'ComplexHalf'");
  std::vector<std::function<void()>> copies;
  for (size_t i = 0; i < to.size(); ++i) copies.push_back(copy_task(to[i], from[i]));
  ++counters.kernels;
  enqueue(current_queue(to[0].get_device()), [copies = std::move(copies)] {
    ++counters.kernels_run;
    for (auto &copy : copies) copy();
  });
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_foreach_copy_", &copy_lists);
  // `copy_` is composite, and reaches CUDA only through this.
  at::native::copy_stub.set_cuda_dispatch_ptr(&copy);
}
} // namespace
} // namespace sim
