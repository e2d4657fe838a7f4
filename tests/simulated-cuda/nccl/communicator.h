// Communicators, their handles, and what moves a rank's stream when a peer waits for it.
#pragma once

#include "clique.h"
#include "streams.h"

#include <optional>

namespace sim::nccl {
struct Communicator {
  Clique clique;
  const int rank;
  const DeviceIndex card;
  const bool sums_wrongly = has_defect("wrong");
  std::atomic<bool> closed = false;
  std::atomic<ncclResult_t> async_error = ncclSuccess;

  // The simulator's lock guards the rest.
  uint64_t calls = 0, last_thread = 0;
  // For each queued collective, the point at which this rank has posted all its data.
  std::deque<Mark> posts;
  std::optional<Mark> end_of_last;

  Communicator(const ncclUniqueId &id, int ranks, int rank, DeviceIndex card)
      : clique(id, ranks, rank, card), rank(rank), card(card) {}

  Seat &seat() const { return clique.seats()[rank]; }

  // Runs its stream until the data of its next collective are posted, if it has queued one. Does not block.
  void post_next();
};
using Shared = std::shared_ptr<Communicator>;

// None of these takes the simulator's lock. A handle that was given up ends the process.
ncclComm_t hand_out(Shared communicator);
Shared look_up(ncclComm_t handle);
Shared give_up(ncclComm_t handle);

// The other ranks of its clique that this process has.
std::vector<Shared> siblings(const Communicator &communicator);
} // namespace sim::nccl
