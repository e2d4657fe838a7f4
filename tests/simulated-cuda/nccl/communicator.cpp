#include "communicator.h"

#include <unistd.h>

#include <map>
#include <thread>

namespace sim::nccl {
void Communicator::post_next() {
  auto held = lock();
  auto next = std::ranges::find_if_not(posts, &Mark::passed);
  if (next != posts.end()) advance(*next);
}

// Kernels must not run on a thread of ours while libtorch is torn down. Exit takes this and keeps it.
static std::mutex &exit_mutex() {
  static auto *mutex = (atexit([] { exit_mutex().lock(); }), new std::mutex);
  return *mutex;
}

// A real card would get to a collective while the host is busy elsewhere. A rank of this process that
// waits moves its siblings itself, so this serves only those of other processes.
static void serve_peers(Shared communicator) {
  Seat &own = communicator->seat();
  auto waits = [&](const Seat &peer) { return peer.process != own.process && peer.posted > own.posted; };
  for (Backoff backoff; !communicator->closed; backoff.pause()) {
    if (std::ranges::none_of(communicator->clique.seats(), waits)) continue;
    auto held = lock();
    std::unique_lock running(exit_mutex(), std::try_to_lock);
    if (!running) return;
    uint64_t before = own.posted;
    if (std::ranges::any_of(communicator->clique.seats(), waits)) communicator->post_next();
    if (own.posted > before) backoff = {};
  }
}

static auto &table_mutex = *new std::mutex;
static auto &table = *new std::map<ncclComm_t, Shared>;

ncclComm_t hand_out(Shared communicator) {
  if (std::ranges::any_of(communicator->clique.seats(), [](const Seat &seat) { return seat.process != getpid(); })) {
    exit_mutex();
    std::thread(serve_peers, communicator).detach();
  }
  ++counters.communicators;
  // Never freed, so that no handle comes twice.
  auto handle = reinterpret_cast<ncclComm_t>(new char);
  std::lock_guard held(table_mutex);
  table[handle] = std::move(communicator);
  return handle;
}

static auto entry_of(ncclComm_t handle) {
  require(handle, ncclInvalidArgument, "the communicator is null");
  auto entry = table.find(handle);
  if (entry != table.end()) return entry;
  fputs("simcuda: an NCCL communicator was used after ncclCommAbort or ncclCommDestroy\n", stderr);
  abort();
}

Shared look_up(ncclComm_t handle) {
  std::lock_guard held(table_mutex);
  return entry_of(handle)->second;
}

Shared give_up(ncclComm_t handle) {
  std::lock_guard held(table_mutex);
  return table.extract(entry_of(handle)).mapped();
}

std::vector<Shared> siblings(const Communicator &communicator) {
  std::lock_guard held(table_mutex);
  std::vector<Shared> found;
  for (auto &[handle, other] : table)
    if (other.get() != &communicator && other->clique.name == communicator.clique.name) found.push_back(other);
  return found;
}
} // namespace sim::nccl
