// The shared memory in which the ranks of one unique id meet, in one process or several.
#pragma once

#include "errors.h"
#include "process.h"

#include <span>

namespace sim::nccl {
constexpr int MAX_RANKS = 16;
constexpr size_t CHUNK_BYTES = 1 << 20;

enum class Kind { AllReduce, Reduce, Broadcast };

// What the ranks of a collective must agree on.
struct Signature {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  int root;

  bool operator==(const Signature &) const = default;
};

// What a rank shows the others. Data moves in rounds: each rank posts a chunk, and reads the others' once
// all have. So no rank is two rounds ahead of another, and two places for each suffice.
struct Seat {
  std::atomic<bool> claimed, ready;
  int ranks;
  pid_t process;
  size_t card;
  std::atomic<uint64_t> posted;
  Signature signatures[2];
};

ncclUniqueId new_id();

// One rank's view of it.
class Clique {
public:
  const std::string name;

  // Takes the seat of `rank`, and does not wait.
  Clique(const ncclUniqueId &id, int ranks, int rank, DeviceIndex card);
  ~Clique();

  // Waits for all ranks, and throws if they do not suit each other.
  void meet();

  std::span<Seat> seats() const;
  char *chunk(int rank, uint64_t round) const;

private:
  struct Layout;
  int ranks, file = -1;
  Layout *shared = nullptr;

  void release();
};
} // namespace sim::nccl
