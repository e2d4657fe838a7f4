#include "allocation.h"
#include "bridge.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/record_stream_ops.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

using Share = std::shared_ptr<c10::DataPtr>;

static void release_share(void *share) { delete static_cast<Share *>(share); }

static const Share *share_in(const c10::DataPtr &data) { return data.cast_context<Share>(&release_share); }

c10::DataPtr another_share(const c10::DataPtr &other, void *data) {
  TORCH_CHECK(share_in(other), "the memory is not from `tt_allocate`");
  return {data, new Share(*share_in(other)), &release_share, other.device()};
}

// After a sticky error, the allocators throw as they free memory that a stream has used. In a destructor
// that would end the process.
static void free_allocation(c10::DataPtr *allocation) {
  free(guarded([&] { allocation->get_deleter()(allocation->release_context()); }));
  delete allocation;
}

// A tensor of bytes on `device`, or with `pinned`, of page-locked host bytes for copies to and from it.
extern "C" char *tt_allocate(int64_t bytes, RawDevice device, bool pinned, at::Tensor **out) {
  return guarded([&] {
    c10::DeviceGuard guard(device);
    auto options = at::TensorOptions(at::kByte);
    at::Tensor tensor = at::empty({bytes}, pinned ? options.pinned_memory(true) : options.device(at::kCUDA));
    Share share(new c10::DataPtr(tensor.storage().set_data_ptr({})), &free_allocation);
    tensor.storage().set_data_ptr_noswap({share->get(), new Share(share), &release_share, share->device()});
    *out = new at::Tensor(std::move(tensor));
  });
}

// libtorch's `record_stream` passes over memory with a deleter that is not its allocator's. This comes
// before it, and records the stream on the shared allocation.
static void record_stream(c10::DispatchKeySet keys, at::Tensor &tensor, c10::Stream stream) {
  if (const Share *share = tensor.is_cuda() && tensor.has_storage() ? share_in(tensor.storage().data_ptr()) : nullptr) {
    return c10::impl::VirtualGuardImpl(c10::kCUDA).recordDataPtrOnStream(**share, stream);
  }
  c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & later, tensor, stream);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("record_stream", TORCH_FN(record_stream)); }
