// Host tensors that stand in for a card's, so that the CPU's kernels can work on them.
#pragma once

#include "memory.h"

#include <ATen/core/Tensor.h>

#include <map>

namespace sim {
using at::Tensor;

// A host tensor on the bytes of `tensor`, which it does not keep alive.
Tensor host_view(const Tensor &tensor);

// Turns one call's card tensors into host tensors, and its results back. Tensors that share a storage
// still do, so that kernels see overlaps.
class Mirror {
public:
  enum Contents {
    // The card's own bytes.
    Real,
    // Zeros, for a trial that finds the results' shapes. Results then get memory, and no values.
    Zeros,
  };
  explicit Mirror(Contents contents) : contents(contents) {}

  // Pass the tensors that the kernel writes first.
  Tensor to_host(const Tensor &tensor, bool written = false);
  Tensor to_card(const Tensor &host);

  // Follows what the kernel did to the shape and storage of an argument that it may write.
  void update(const Tensor &tensor);

private:
  struct Origin {
    c10::Storage on_card;
    // Where the host storage's bytes were before the kernel ran.
    const void *bytes;
  };

  Contents contents;
  std::map<c10::StorageImpl *, c10::Storage> host_storages;
  std::map<c10::StorageImpl *, Origin> origins;
  std::map<c10::TensorImpl *, Tensor> host_tensors, card_tensors;

  c10::Storage to_card(const c10::Storage &host);
  Tensor fill_sparse(Tensor to, const Tensor &from);
  Tensor new_sparse(c10::DispatchKey key, const Tensor &like);
};
} // namespace sim
