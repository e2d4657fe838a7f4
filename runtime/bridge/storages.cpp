// Finds the memory that a tensor keeps alive.
#include "bridge.h"

// `sys::storages::Storage`, which documents the fields.
struct Storage {
  const void *id;
  size_t bytes;
  size_t users;
};
static_assert(sizeof(Storage) == 24 && offsetof(Storage, bytes) == 8 && offsetof(Storage, users) == 16);

// Fills up to three entries, and leaves the others as they are.
extern "C" char *tt_storages(const at::Tensor *tensor, Storage *out) {
  return guarded([&] {
    if (!tensor->defined()) return;
    auto note = [&](const at::Tensor &part) {
      if (!part.has_storage()) return;
      const c10::Storage &storage = part.storage();
      *out++ = {storage.unsafeGetStorageImpl(), storage.nbytes(), storage.use_count()};
    };
    switch (tensor->layout()) {
    case c10::kSparse:
      note(tensor->_indices()), note(tensor->_values());
      break;
    case c10::kSparseCsr:
    case c10::kSparseBsr:
      note(tensor->crow_indices()), note(tensor->col_indices()), note(tensor->values());
      break;
    case c10::kSparseCsc:
    case c10::kSparseBsc:
      note(tensor->ccol_indices()), note(tensor->row_indices()), note(tensor->values());
      break;
    default:
      note(*tensor);
    }
  });
}

// A handle that keeps no elements alive.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

extern "C" WeakTensor *tt_downgrade(const at::Tensor *tensor) noexcept { return new WeakTensor(tensor->getIntrusivePtr()); }
extern "C" at::Tensor *tt_upgrade(const WeakTensor *weak) noexcept { return new at::Tensor(weak->lock()); }
extern "C" void tt_free_weak(WeakTensor *weak) noexcept { delete weak; }
