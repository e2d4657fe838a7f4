// Makes tensors on memory that exists already, without the dispatcher.
#include "bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>

static at::Tensor on_storage(c10::Storage storage, int8_t scalar_type) {
  TORCH_CHECK(scalar_type >= 0, "unknown dtype");
  auto type = static_cast<c10::ScalarType>(scalar_type);
  c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(type));
}

static c10::Storage storage_of(c10::DataPtr data, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetCPUAllocator(), /*resizable=*/true};
}

// A host tensor with a storage and a version counter of its own. It owns `lease` from the start.
// Null `strides` mean row-major.
extern "C" char *tt_adopt(void *data, size_t bytes, void *lease, void (*release)(void *), int8_t scalar_type,
                          const int64_t *sizes, const int64_t *strides, size_t rank, bool trainable, at::Tensor **out) {
  return guarded([&] {
    at::Tensor tensor = on_storage(storage_of({data, lease, release, c10::kCPU}, bytes), scalar_type);
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    if (strides) {
      impl->set_sizes_and_strides(c10::IntArrayRef(sizes, rank), c10::IntArrayRef(strides, rank));
    } else {
      impl->set_sizes_contiguous(c10::IntArrayRef(sizes, rank));
    }
    if (trainable) impl->set_requires_grad(true);
    *out = new at::Tensor(std::move(tensor));
  });
}

// A vector on part of the storage of `impl`, unknown to autograd.
extern "C" char *tt_alias(const c10::TensorImpl *impl, int8_t scalar_type, int64_t offset, int64_t length,
                          at::Tensor **out) {
  return guarded([&] {
    at::Tensor tensor = on_storage(impl->storage(), scalar_type);
    int64_t capacity = impl->storage().nbytes() / tensor.element_size();
    TORCH_CHECK(offset >= 0 && length >= 0 && length <= capacity - offset, "a tensor exceeds its storage");
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({length});
    tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
    *out = new at::Tensor(std::move(tensor));
  });
}

// Whether the storage of `impl` is on the host, and includes these bytes.
extern "C" bool tt_holds(const c10::TensorImpl *impl, uintptr_t start, size_t len) noexcept {
  const c10::Storage &storage = impl->unsafe_storage();
  if (!storage || !storage.device().is_cpu()) return false;
  auto first = reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  return first && first <= start && start + len <= first + storage.nbytes();
}

// Converts `length` host elements with libtorch's own kernel.
extern "C" char *tt_cast(void *to, int8_t to_type, void *from, int8_t from_type, int64_t length) {
  return guarded([&] {
    auto vector = [&](void *data, int8_t type) {
      size_t bytes = length * c10::elementSize(static_cast<c10::ScalarType>(type));
      at::Tensor tensor = on_storage(storage_of({data, c10::kCPU}, bytes), type);
      tensor.unsafeGetTensorImpl()->set_sizes_contiguous({length});
      return tensor;
    };
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    vector(to, to_type).copy_(vector(from, from_type));
  });
}
