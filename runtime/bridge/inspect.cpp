// Reads a tensor's metadata in one call.
#include "bridge.h"
#include "note.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

// `sys::inspect::Fields`, which documents the fields.
struct Facts {
  const void *id;
  const void *storage;
  const void *base;
  const void *note;
  void *data;
  const int64_t *sizes;
  const int64_t *strides;
  int64_t rank;
  int64_t offset;
  int64_t elements;
  int64_t storage_bytes;
  uint32_t version;
  uint32_t handles;
  RawDevice device;
  int8_t scalar_type;
  bool strided;
  bool dense;
  bool contiguous;
  bool trainable;
  bool computed;
  bool has_gradient;
  bool cut_off;
};
static_assert(sizeof(Facts) == 112 && offsetof(Facts, note) == 24 && offsetof(Facts, sizes) == 40 &&
              offsetof(Facts, rank) == 56 && offsetof(Facts, storage_bytes) == 80 && offsetof(Facts, version) == 88 &&
              offsetof(Facts, device) == 96 && offsetof(Facts, strided) == 99 && offsetof(Facts, trainable) == 102 &&
              offsetof(Facts, cut_off) == 105);

// A view's `_base` is the root of its chain of views. If that root takes no gradient, as after
// `reshape(..).set_requires_grad(true)`, the tensor that does is at the end of the view's history.
static const void *base_of(const at::Tensor &view, torch::autograd::Node *node) {
  if (!view._base().requires_grad()) {
    while (node && node->num_outputs() == 1) node = node->next_edge(0).function.get();
    if (auto *leaf = dynamic_cast<torch::autograd::AccumulateGrad *>(node)) {
      return leaf->variable.unsafeGetTensorImpl();
    }
  }
  return view._base().unsafeGetTensorImpl();
}

extern "C" char *tt_inspect(const at::Tensor *tensor, Facts *facts) {
  return guarded([&] {
    *facts = {};
    if (!tensor->defined()) return;
    c10::TensorImpl *impl = tensor->unsafeGetTensorImpl();
    facts->id = impl;
    facts->handles = tensor->use_count();
    facts->version = impl->version_counter().enabled() ? impl->version_counter().current_version() : 0;
    facts->sizes = impl->sizes().data();
    facts->rank = impl->dim();
    facts->elements = impl->numel();
    facts->device = {static_cast<int8_t>(impl->device().type()), impl->device().index()};
    facts->scalar_type = static_cast<int8_t>(tensor->scalar_type());
    facts->strided = impl->layout() == c10::kStrided && impl->has_storage() &&
                     !impl->is_quantized() && !impl->is_conj() && !impl->is_neg() &&
                     !impl->_is_zerotensor();
    if (facts->strided) {
      c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
      facts->storage = storage;
      facts->storage_bytes = storage->nbytes();
      facts->data = const_cast<void *>(impl->data());
      facts->strides = impl->strides().data();
      facts->offset = impl->storage_offset();
      facts->dense = impl->is_non_overlapping_and_dense();
      facts->contiguous = impl->is_contiguous();
    }
    // The fields are read directly because `grad_fn()` rewrites a stale view's history, or throws.
    if (auto *meta = static_cast<torch::autograd::AutogradMeta *>(impl->autograd_meta())) {
      std::scoped_lock lock(meta->mutex_);
      facts->note = Note::value_in(*meta);
      facts->computed = meta->grad_fn_ != nullptr;
      facts->trainable = meta->requires_grad_ && !facts->computed;
      facts->has_gradient = meta->grad_.defined();
      if (tensor->is_view()) {
        facts->base = base_of(*tensor, meta->grad_fn_.get());
        auto made = static_cast<torch::autograd::DifferentiableViewMeta *>(meta)->get_creation_meta();
        facts->cut_off = made == torch::autograd::CreationMeta::NO_GRAD_MODE;
      }
    }
  });
}
