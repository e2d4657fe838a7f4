#include "mirror.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <sys/mman.h>

namespace sim {
using c10::DispatchKey, c10::Storage;

static Storage host_storage(c10::DataPtr data, const Storage &like) {
  return {{}, like.nbytes(), std::move(data), c10::GetCPUAllocator(), like.resizable()};
}

static Storage same_bytes(const Storage &storage) {
  if (storage.device().is_cuda()) expect_live(storage);
  return host_storage({host_address(storage.data()), kCPU}, storage);
}

static void *map_zeros() {
  void *start = mmap(nullptr, card_bytes(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "the simulator has no address space left");
  madvise(start, card_bytes(), MADV_HUGEPAGE);
  return start;
}

// Large inputs share pages that take no memory. Small ones do not, since some kernels write arguments
// that their schema calls inputs, such as running statistics.
static Storage zeros_like(const Storage &storage, bool written) {
  if (!written && storage.nbytes() >= 1 << 20) {
    static void *shared = map_zeros();
    return host_storage({shared, kCPU}, storage);
  }
  void *own = calloc(storage.nbytes() + 1, 1);
  TORCH_CHECK(own, "the simulator is out of memory");
  return host_storage({own, own, &free, kCPU}, storage);
}

// A tensor that lies on `storage` as `like` lies on its own.
static Tensor laid_on(Storage storage, const Tensor &like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

Tensor host_view(const Tensor &tensor) { return laid_on(same_bytes(tensor.storage()), tensor); }

Tensor Mirror::to_host(const Tensor &tensor, bool written) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  Tensor &host = host_tensors[tensor.unsafeGetTensorImpl()];
  if (host.defined()) return host;
  if (tensor.is_sparse()) {
    host = new_sparse(DispatchKey::SparseCPU, tensor);
  } else {
    Storage &storage = host_storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = contents == Real ? same_bytes(tensor.storage()) : zeros_like(tensor.storage(), written);
    origins[storage.unsafeGetStorageImpl()] = {tensor.storage(), storage.data()};
    host = laid_on(storage, tensor);
  }
  card_tensors[host.unsafeGetTensorImpl()] = tensor;
  return host;
}

// A storage that the kernel made or grew gets new memory on the current card.
Storage Mirror::to_card(const Storage &host) {
  auto &[storage, bytes] = origins[host.unsafeGetStorageImpl()];
  if (!storage) storage = Storage({}, 0, &card_allocator(), /*resizable=*/true);
  if (host.nbytes() == 0 || (host.data() == bytes && host.nbytes() == storage.nbytes())) return storage;

  c10::DataPtr grown = card_allocator().allocate(host.nbytes());
  if (contents == Real) {
    enqueue(current_queue(-1), [to = host_address(grown.get()), host] { memcpy(to, host.data(), host.nbytes()); });
  } else if (storage.nbytes() > 0) {
    card_allocator().copy_data(grown.get(), storage.data(), std::min(storage.nbytes(), host.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(grown));
  storage.set_nbytes(host.nbytes());
  bytes = host.data();
  return storage;
}

Tensor Mirror::to_card(const Tensor &host) {
  if (!host.defined()) return host;
  if (auto known = card_tensors.find(host.unsafeGetTensorImpl()); known != card_tensors.end()) return known->second;
  return host.is_sparse() ? new_sparse(DispatchKey::SparseCUDA, host) : laid_on(to_card(host.storage()), host);
}

void Mirror::update(const Tensor &tensor) {
  Tensor host = to_host(tensor);
  if (host.is_sparse()) return void(fill_sparse(tensor, host));
  c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
  Storage storage = to_card(host.storage());
  if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
  bool moved = host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
               host.storage_offset() != tensor.storage_offset();
  if (moved) impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
}

// Makes the sparse tensor `to` like `from`, with its parts mirrored.
Tensor Mirror::fill_sparse(Tensor to, const Tensor &from) {
  auto *target = static_cast<at::SparseTensorImpl *>(to.unsafeGetTensorImpl());
  auto *source = static_cast<at::SparseTensorImpl *>(from.unsafeGetTensorImpl());
  auto part = [&](const Tensor &tensor) { return to.is_cuda() ? to_card(tensor) : to_host(tensor); };
  target->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
  target->set_indices_and_values_unsafe(part(source->indices()), part(source->values()));
  target->set_coalesced(source->coalesced());
  return to;
}

Tensor Mirror::new_sparse(DispatchKey key, const Tensor &like) {
  return fill_sparse(at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), like.dtype()), like);
}
} // namespace sim
