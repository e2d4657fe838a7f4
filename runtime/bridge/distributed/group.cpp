// libtorch's own process group: c10d's TCP store, and Gloo's collectives.
#define USE_C10D_GLOO
#include "../bridge.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

using c10d::ProcessGroupGloo;

extern "C" char *tt_store_connect(const char *host, uint16_t port, bool serves, int64_t timeout_ms, c10d::Store **out) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = serves;
    options.waitWorkers = false;
    options.timeout = std::chrono::milliseconds(timeout_ms);
    *out = c10::make_intrusive<c10d::TCPStore>(host, options).release();
  });
}

extern "C" char *tt_store_set(c10d::Store *store, const char *key, const char *value) {
  return guarded([&] { store->set(key, std::string(value)); });
}

// Waits for the key, and gives a `malloc`ed string.
extern "C" char *tt_store_get(c10d::Store *store, const char *key, char **value) {
  return guarded([&] { *value = strdup(store->get_to_str(key).c_str()); });
}

extern "C" char *tt_store_has(c10d::Store *store, const char *key, bool *has) {
  return guarded([&] { *has = store->check({key}); });
}

// An empty `interface` means the one that this machine's name resolves to.
extern "C" char *tt_group_join(c10d::Store *whole, const char *prefix, const char *interface, int rank, int size,
                               int64_t timeout_ms, c10d::Backend **out) {
  return guarded([&] {
    std::chrono::milliseconds timeout(timeout_ms);
    auto store = c10::make_intrusive<c10d::PrefixStore>(prefix, c10::intrusive_ptr<c10d::Store>::reclaim_copy(whole));
    auto options = ProcessGroupGloo::Options::create(timeout);
    options->devices.push_back(*interface ? ProcessGroupGloo::createDeviceForInterface(interface)
                                          : ProcessGroupGloo::createDefaultDevice());
    *out = c10::make_intrusive<ProcessGroupGloo>(store, rank, size, options).release();
  });
}

extern "C" void tt_group_free(c10d::Backend *group) noexcept { c10::intrusive_ptr<c10d::Backend>::reclaim(group); }

// `sys::group::Reduction`.
static_assert(c10d::ReduceOp::SUM == 0 && c10d::ReduceOp::MIN == 3 && c10d::ReduceOp::MAX == 4);

// These start an exchange in place. The work keeps the tensor alive.

extern "C" char *tt_group_all_reduce(c10d::Backend *group, const at::Tensor *tensor, uint8_t reduction, c10d::Work **out) {
  return guarded([&] {
    std::vector<at::Tensor> one{*tensor};
    c10d::AllreduceOptions options;
    options.reduceOp = static_cast<c10d::ReduceOp::RedOpType>(reduction);
    *out = group->allreduce(one, options).release();
  });
}

extern "C" char *tt_group_reduce(c10d::Backend *group, const at::Tensor *tensor, int root, c10d::Work **out) {
  return guarded([&] {
    std::vector<at::Tensor> one{*tensor};
    c10d::ReduceOptions options;
    options.rootRank = root;
    *out = group->reduce(one, options).release();
  });
}

extern "C" char *tt_group_broadcast(c10d::Backend *group, const at::Tensor *tensor, int root, c10d::Work **out) {
  return guarded([&] {
    std::vector<at::Tensor> one{*tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    *out = group->broadcast(one, options).release();
  });
}

// Sends to one rank or receives from it, and waits.
extern "C" char *tt_group_pass(c10d::Backend *group, const at::Tensor *tensor, int other, bool sends) {
  return guarded([&] {
    std::vector<at::Tensor> one{*tensor};
    (sends ? group->send(one, other, 0) : group->recv(one, other, 0))->wait();
  });
}

// A wait that runs out throws, and leaves the work running.
extern "C" char *tt_work_wait(c10d::Work *work, int64_t timeout_ms, bool *done) {
  return guarded([&] {
    try {
      *done = work->wait(std::chrono::milliseconds(timeout_ms));
    } catch (...) {
      *done = work->isCompleted() && work->wait();
    }
  });
}

extern "C" void tt_work_free(c10d::Work *work) noexcept { c10::intrusive_ptr<c10d::Work>::reclaim(work); }
