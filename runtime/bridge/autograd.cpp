// The autograd state that tch can read but not write.
#include "bridge.h"

// An undefined `gradient` removes the one that is there.
extern "C" char *tt_set_gradient(const at::Tensor *tensor, const at::Tensor *gradient) {
  return guarded([&] { tensor->mutable_grad() = *gradient; });
}

extern "C" char *tt_bump_version(const at::Tensor *tensor) {
  return guarded([&] { tensor->unsafeGetTensorImpl()->bump_version(); });
}
