// Reads a tensor's metadata in one call.
#include "bridge.h"
#include "note.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

// `sys::inspect::RawMeta`, which documents the fields.
struct RawMeta {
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
  bool inference;
  bool hollow;
};
static_assert(sizeof(RawMeta) == 112 && offsetof(RawMeta, note) == 24 && offsetof(RawMeta, sizes) == 40 &&
              offsetof(RawMeta, rank) == 56 && offsetof(RawMeta, storage_bytes) == 80 && offsetof(RawMeta, version) == 88 &&
              offsetof(RawMeta, device) == 96 && offsetof(RawMeta, strided) == 99 && offsetof(RawMeta, trainable) == 102 &&
              offsetof(RawMeta, cut_off) == 105);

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

extern "C" char *tt_inspect(const at::Tensor *tensor, RawMeta *out) {
  return guarded([&] {
    *out = {};
    if (!tensor->defined()) return;
    c10::TensorImpl *impl = tensor->unsafeGetTensorImpl();
    out->id = impl;
    out->handles = tensor->use_count();
    out->inference = impl->is_inference();
    out->version = impl->version_counter().enabled() ? impl->version_counter().current_version() : 0;
    out->sizes = impl->sizes().data();
    out->rank = impl->dim();
    out->elements = impl->numel();
    out->device = {static_cast<int8_t>(impl->device().type()), impl->device().index()};
    out->scalar_type = static_cast<int8_t>(tensor->scalar_type());
    out->strided = impl->layout() == c10::kStrided && impl->has_storage() &&
                     !impl->is_quantized() && !impl->is_conj() && !impl->is_neg() &&
                     !impl->_is_zerotensor();
    if (out->strided) {
      c10::StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
      out->storage = storage;
      out->storage_bytes = storage->nbytes();
      out->hollow = storage->_mutable_data_ptr_no_checks().get_deleter() == &release_origin;
      if (!out->hollow) out->data = const_cast<void *>(impl->data());
      out->strides = impl->strides().data();
      out->offset = impl->storage_offset();
      out->dense = impl->is_non_overlapping_and_dense();
      out->contiguous = impl->is_contiguous();
    }
    // The fields are read directly because `grad_fn()` rewrites a stale view's history, or throws.
    if (auto *meta = static_cast<torch::autograd::AutogradMeta *>(impl->autograd_meta())) {
      std::scoped_lock lock(meta->mutex_);
      out->note = Note::value_in(*meta);
      out->computed = meta->grad_fn_ != nullptr;
      out->trainable = meta->requires_grad_ && !out->computed;
      out->has_gradient = meta->grad_.defined();
      if (tensor->is_view()) {
        out->base = base_of(*tensor, meta->grad_fn_.get());
        auto made = static_cast<torch::autograd::DifferentiableViewMeta *>(meta)->get_creation_meta();
        out->cut_off = made == torch::autograd::CreationMeta::NO_GRAD_MODE;
      }
    }
  });
}

// Gives the rank, and the lengths of up to six axes.
extern "C" char *tt_sizes(const at::Tensor *tensor, int64_t out[6], size_t *rank) {
  return guarded([&] {
    c10::IntArrayRef sizes = tensor->sizes();
    *rank = sizes.size();
    for (size_t axis = 0; axis < 6 && axis < sizes.size(); ++axis) out[axis] = sizes[axis];
  });
}

// Starts to fetch what `tt_inspect` will read. It follows each pointer for all the tensors in turn, so
// that their cache misses overlap.
extern "C" void tt_prefetch(const at::Tensor *const *tensors, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) {
    const char *impl = reinterpret_cast<const char *>(tensors[i]->unsafeGetTensorImpl());
    for (size_t offset = 0; offset < sizeof(c10::TensorImpl) + 63; offset += 64) __builtin_prefetch(impl + offset);
  }
  for (size_t i = 0; i < count; ++i) {
    const c10::TensorImpl *impl = tensors[i]->unsafeGetTensorImpl();
    const void *version;
    static_assert(sizeof impl->version_counter() == sizeof version);
    std::memcpy(&version, &impl->version_counter(), sizeof version);
    __builtin_prefetch(version);
    __builtin_prefetch(impl->unsafe_storage().unsafeGetStorageImpl());
    __builtin_prefetch(impl->autograd_meta());
  }
}
