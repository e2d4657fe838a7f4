// The file has one page until all ranks are there, and then loses its name. So a rank that is killed
// leaves that page at most.
#include "clique.h"
#include "streams.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>
#include <set>

namespace sim::nccl {
struct Clique::Layout {
  Seat seats[MAX_RANKS];
  alignas(4096) char chunks[MAX_RANKS][2][CHUNK_BYTES];
};

constexpr char PREFIX[] = "/simulated-nccl-";

ncclUniqueId new_id() {
  std::random_device random;
  ncclUniqueId id{};
  snprintf(id.internal, sizeof id.internal, "%s%d-%08x%08x", PREFIX, getpid(), random(), random());
  return id;
}

// A process may give up on an init, and exit while a thread still waits in it.
static void remove_at_exit(const std::string &name) {
  static auto &mutex = *new std::mutex;
  static auto &names = *new std::set<std::pair<pid_t, std::string>>;
  std::lock_guard held(mutex);
  if (names.empty()) atexit([] {
    std::lock_guard held(mutex);
    for (auto &[process, name] : names)
      if (process == getpid()) shm_unlink(name.c_str());
  });
  names.emplace(getpid(), name);
}

static size_t identity(DeviceIndex card) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return std::hash<std::string>()(c10::str(int(card), " of ", visible ? visible : "all"));
}

Clique::Clique(const ncclUniqueId &id, int ranks, int rank, DeviceIndex card)
    : name(id.internal, strnlen(id.internal, sizeof id.internal)), ranks(ranks) {
  require(name.starts_with(PREFIX), ncclInvalidArgument, "the id is not one of ncclGetUniqueId");
  remove_at_exit(name);
  try {
    file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    bool made = file >= 0 && posix_fallocate(file, 0, sizeof Layout::seats) == 0;
    void *start = made ? mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    require(start != MAP_FAILED, ncclSystemError, "there is no shared memory for ", name);
    shared = static_cast<Layout *>(start);
    require(!seats()[rank].claimed.exchange(true), ncclInvalidUsage, "rank ", rank, " joins twice");
  } catch (ncclResult_t) {
    release();
    throw;
  }
  Seat &seat = seats()[rank];
  seat.ranks = ranks;
  seat.process = getpid();
  seat.card = identity(card);
  seat.ready = true;
}

Clique::~Clique() { release(); }

void Clique::release() {
  if (shared) munmap(shared, sizeof(Layout));
  if (file >= 0) close(file);
}

void Clique::meet() {
  for (Seat &seat : seats()) {
    for (Backoff backoff; !seat.ready;) backoff.pause();
    require(seat.ranks == ranks, ncclInvalidUsage, "one rank expects ", ranks, " ranks and another ", seat.ranks);
  }
  shm_unlink(name.c_str());
  for (int rank = 0; rank < ranks; ++rank)
    for (int other = 0; other < rank; ++other)
      require(seats()[rank].card != seats()[other].card, ncclInvalidUsage, "ranks ", other, " and ", rank,
              " are on one card");
  require(ftruncate(file, sizeof(Layout)) == 0, ncclSystemError, "there is no shared memory for ", name);
}

std::span<Seat> Clique::seats() const { return {shared->seats, size_t(ranks)}; }
char *Clique::chunk(int rank, uint64_t round) const { return shared->chunks[rank][round % 2]; }
} // namespace sim::nccl
