// NCCL's C functions, and its groups. A call outside a group is a group of its own.
#include "collectives.h"

namespace sim::nccl {
namespace {
struct Init {
  ncclComm_t *handle;
  ncclUniqueId id;
  int ranks, rank;
  DeviceIndex card;
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Init> inits;
  std::vector<Call> calls;
};
thread_local Group group;

template <typename Body> ncclResult_t result_of(Body body) try {
  body();
  return ncclSuccess;
} catch (ncclResult_t code) {
  return code;
} catch (const c10::Error &error) {
  return report(ncclUnhandledCudaError, error.what_without_backtrace());
}

// An error also fails the group, which then does nothing.
template <typename Body> ncclResult_t in_group(Body add) {
  ncclGroupStart();
  ncclResult_t added = result_of(add);
  if (added != ncclSuccess) group.error = added;
  ncclResult_t ended = ncclGroupEnd();
  return added != ncclSuccess ? added : ended;
}

void initialise(const std::vector<Init> &inits) {
  require(!has_defect("broken"), ncclSystemError, "SIM_NCCL is broken");
  std::vector<Shared> made;
  for (const Init &init : inits) made.push_back(std::make_shared<Communicator>(init.id, init.ranks, init.rank, init.card));
  for (const Shared &communicator : made) communicator->clique.meet();
  for (size_t i = 0; i < inits.size(); ++i) *inits[i].handle = hand_out(made[i]);
}

ncclResult_t collective(Signature signature, ncclRedOp_t op, const void *from, void *to, ncclComm_t handle,
                        cudaStream_t stream) {
  return in_group([&] {
    Call call{look_up(handle), signature, from, to, stream};
    require(op == ncclSum, ncclInvalidArgument, "the simulator lacks reduction ", int(op));
    check(call);
    group.calls.push_back(call);
  });
}
} // namespace
} // namespace sim::nccl

using namespace sim::nccl;

ncclResult_t ncclGetVersion(int *version) {
  *version = has_defect("old") ? NCCL_VERSION(2, 8, 4) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t code) {
  switch (code) {
  case ncclSuccess: return "no error";
  case ncclUnhandledCudaError: return "CUDA error";
  case ncclSystemError: return "system error";
  case ncclInvalidArgument: return "invalid argument";
  case ncclInvalidUsage: return "invalid usage";
  default: return "an error that the simulator never returns";
  }
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = new_id();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int ranks, ncclUniqueId id, int rank) {
  return in_group([&] {
    *handle = nullptr;
    require(rank >= 0 && rank < ranks && ranks <= MAX_RANKS, ncclInvalidArgument, "rank ", rank, " of ", ranks);
    sim::start_context(-1);
    group.inits.push_back({handle, id, ranks, rank, sim::current_card});
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
  return result_of([&] { *error = look_up(handle)->async_error; });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle) give_up(handle)->closed = true;
  return ncclSuccess;
}

// Like NCCL's, it first finishes what is queued, and so hangs if a peer does not take part.
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Shared communicator = give_up(handle);
  auto end = (sim::lock(), communicator->end_of_last);
  if (end) sim::reach(*end);
  communicator->closed = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return report(ncclInvalidUsage, "no group is open");
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess) return ended.error;
  return result_of([&] {
    if (!ended.inits.empty()) initialise(ended.inits);
    if (!ended.calls.empty()) launch(ended.calls);
  });
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective({Kind::AllReduce, count, type, 0}, op, from, to, handle, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return collective({Kind::Reduce, count, type, root}, op, from, to, handle, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                           cudaStream_t stream) {
  return collective({Kind::Broadcast, count, type, root}, ncclSum, from, to, handle, stream);
}
