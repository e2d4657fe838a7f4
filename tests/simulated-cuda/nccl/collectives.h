// Checking a collective, and queueing it on its stream.
#pragma once

#include "communicator.h"

namespace sim::nccl {
struct Call {
  Shared communicator;
  Signature signature;
  const void *from;
  void *to;
  cudaStream_t stream;

  bool sends() const { return signature.kind != Kind::Broadcast || signature.root == communicator->rank; }
  bool receives() const { return signature.kind != Kind::Reduce || signature.root == communicator->rank; }
};

// Throws unless its arguments suit its communicator.
void check(const Call &call);

// Queues the calls of one group, or throws and queues none.
void launch(const std::vector<Call> &calls);
} // namespace sim::nccl
