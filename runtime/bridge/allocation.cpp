// Memory from libtorch's CUDA allocators that can be freed after a sticky error.
//
// Those allocators record an event as they free memory that another stream has used. After such an error
// that throws, and in a destructor it would end the process.
#include "bridge.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/record_stream_ops.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

static void release_quietly(void *context) {
  auto *allocation = static_cast<c10::DataPtr *>(context);
  free(guarded([&] { allocation->get_deleter()(allocation->release_context()); }));
  delete allocation;
}

static void wrap_allocation(const c10::Storage &storage) {
  auto *allocation = new c10::DataPtr(storage.set_data_ptr({}));
  storage.set_data_ptr_noswap({allocation->get(), allocation, &release_quietly, allocation->device()});
}

// `tensor` is new, and on a card.
extern "C" char *tt_wrap_allocation(const at::Tensor *tensor) {
  return guarded([&] { wrap_allocation(tensor->storage()); });
}

// Page-locked host bytes. libtorch pins through a card that has a context, so this starts none.
extern "C" char *tt_pinned(int64_t bytes, at::Tensor **out) {
  return guarded([&] {
    at::Tensor tensor = at::empty({bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    wrap_allocation(tensor.storage());
    *out = new at::Tensor(std::move(tensor));
  });
}

// libtorch's `record_stream` passes over memory with a deleter that is not its allocator's. This comes
// before it, and records the stream on the allocation inside.
static void record_stream(c10::DispatchKeySet keys, at::Tensor &tensor, c10::Stream stream) {
  if (tensor.is_cuda() && tensor.has_storage()) {
    if (auto *allocation = tensor.storage().data_ptr().cast_context<c10::DataPtr>(&release_quietly))
      return c10::impl::VirtualGuardImpl(c10::kCUDA).recordDataPtrOnStream(*allocation, stream);
  }
  c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & later, tensor, stream);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("record_stream", TORCH_FN(record_stream)); }
