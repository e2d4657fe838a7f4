// libtorch's own process group: c10d's TCP store, and Gloo's collectives.
#define USE_C10D_GLOO
#include "../bridge.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

using c10d::ProcessGroupGloo;

// An empty `interface` means the one that this machine's name resolves to.
extern "C" char *tt_group_join(const char *host, uint16_t port, bool hosts_store, const char *prefix,
                               const char *interface, int rank, int size, int64_t timeout_ms, c10d::Backend **out) {
  return guarded([&] {
    std::chrono::milliseconds timeout(timeout_ms);
    c10d::TCPStoreOptions rendezvous;
    rendezvous.port = port;
    rendezvous.isServer = hosts_store;
    rendezvous.numWorkers = size;
    rendezvous.waitWorkers = false;
    rendezvous.timeout = timeout;
    auto store = c10::make_intrusive<c10d::PrefixStore>(prefix, c10::make_intrusive<c10d::TCPStore>(host, rendezvous));

    auto options = ProcessGroupGloo::Options::create(timeout);
    options->devices.push_back(*interface ? ProcessGroupGloo::createDeviceForInterface(interface)
                                          : ProcessGroupGloo::createDefaultDevice());
    *out = c10::make_intrusive<ProcessGroupGloo>(store, rank, size, options).release();
  });
}

// Starts all the sums before it waits for any, and waits for all before it reports a failure.
extern "C" char *tt_group_sum(c10d::Backend *group, const at::Tensor *const *tensors, size_t count) {
  return guarded([&] {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (size_t i = 0; i < count; ++i) {
      std::vector<at::Tensor> one{*tensors[i]};
      works.push_back(group->allreduce(one));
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
