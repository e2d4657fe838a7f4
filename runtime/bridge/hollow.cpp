// Storages that have a size and no memory. libtorch throws if a kernel asks for their elements.
#include "bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>

// A value of Rust's, and the function that frees it.
using Origin = std::unique_ptr<void, void (*)(void *)>;

void release_origin(void *origin) { delete static_cast<Origin *>(origin); }

// Frees the memory of `storage`, which owns `origin` from the start.
static void hollow_out(c10::StorageImpl &storage, void *origin, void (*release)(void *), const char *refusal) {
  storage.set_data_ptr_noswap({nullptr, new Origin(origin, release), &release_origin, storage.device()});
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(refusal);
}

extern "C" char *tt_hollow_out(const c10::TensorImpl *impl, void *origin, void (*release)(void *), const char *refusal) {
  return guarded([&] { hollow_out(*impl->storage().unsafeGetStorageImpl(), origin, release, refusal); });
}

// A hollow vector of `bytes` bytes on the host.
extern "C" char *tt_hollow(size_t bytes, void *origin, void (*release)(void *), const char *refusal, at::Tensor **out) {
  return guarded([&] {
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, c10::kCPU));
    hollow_out(*storage.unsafeGetStorageImpl(), origin, release, refusal);
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                           caffe2::TypeMeta::Make<uint8_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(bytes)});
    *out = new at::Tensor(std::move(tensor));
  });
}

// Null unless the storage of `impl` is hollow.
extern "C" void *tt_origin(const c10::TensorImpl *impl) noexcept {
  c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
  auto *origin = storage ? storage->_mutable_data_ptr_no_checks().cast_context<Origin>(&release_origin) : nullptr;
  return origin ? origin->get() : nullptr;
}

// libtorch 2.11 has no call that clears this private flag. An explicit instantiation may name it.
template <auto Flag> struct Refusal {
  friend bool &refuses(c10::StorageImpl &storage) { return storage.*Flag; }
};
template struct Refusal<&c10::StorageImpl::throw_on_immutable_data_ptr_>;
bool &refuses(c10::StorageImpl &storage);

// Gives the hollow storage of `impl` the memory of the storage of `values`.
extern "C" char *tt_fill_hollow(const c10::TensorImpl *impl, const at::Tensor *values) {
  return guarded([&] {
    c10::StorageImpl &storage = *impl->storage().unsafeGetStorageImpl();
    const c10::Storage &memory = values->storage();
    TORCH_CHECK(memory.device() == storage.device() && memory.nbytes() >= storage.nbytes(),
                "the values do not fill the storage");
    c10::DataPtr data(memory.mutable_data(), new c10::Storage(memory),
                      [](void *kept) { delete static_cast<c10::Storage *>(kept); }, memory.device());
    refuses(storage) = false;
    storage.set_data_ptr(std::move(data));
  });
}
