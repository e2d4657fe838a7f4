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

// `sys::group::Operation`.
static_assert(c10d::ReduceOp::SUM == 0 && c10d::ReduceOp::MIN == 3 && c10d::ReduceOp::MAX == 4);

// Starts all the reductions before it waits for any, and waits for all before it reports a failure.
extern "C" char *tt_group_reduce(c10d::Backend *group, const at::Tensor *const *tensors, const uint8_t *operations,
                                 size_t count) {
  return guarded([&] {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (size_t i = 0; i < count; ++i) {
      std::vector<at::Tensor> one{*tensors[i]};
      c10d::AllreduceOptions options;
      options.reduceOp = static_cast<c10d::ReduceOp::RedOpType>(operations[i]);
      works.push_back(group->allreduce(one, options));
    }
    std::exception_ptr failure;
    for (auto &work : works) {
      try {
        work->wait();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  });
}

extern "C" char *tt_group_broadcast(c10d::Backend *group, const at::Tensor *tensor, int root) {
  return guarded([&] {
    std::vector<at::Tensor> one{*tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    group->broadcast(one, options)->wait();
  });
}
