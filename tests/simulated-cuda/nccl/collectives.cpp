#include "collectives.h"
#include "memory.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

namespace sim::nccl {
namespace {
// Calls `body` with a value of the type that `type` names.
template <typename Body> auto with_type(ncclDataType_t type, Body body) {
  switch (type) {
  case ncclUint8: return body(uint8_t{});
  case ncclFloat16: return body(c10::Half{});
  case ncclBfloat16: return body(c10::BFloat16{});
  case ncclFloat32: return body(float{});
  case ncclFloat64: return body(double{});
  default: throw report(ncclInvalidArgument, c10::str("the simulator lacks data type ", int(type)));
  }
}

size_t bytes_of(const Signature &signature) {
  size_t each = with_type(signature.type, [](auto element) { return sizeof element; });
  require(signature.count <= SIZE_MAX / each, ncclInvalidArgument, "the count is ", signature.count);
  return signature.count * each;
}

Queue &queue_for(const Call &call) {
  for (c10::StreamId id = 0; id <= POOLED_STREAMS; ++id) {
    Queue &queue = queue_of(c10::Stream(c10::Stream::UNSAFE, {kCUDA, call.communicator->card}, id));
    if (static_cast<void *>(call.stream) == (id ? &queue : nullptr)) return queue;
  }
  throw report(ncclInvalidArgument, "the stream is not on the communicator's card");
}

// One rank's part in a collective, as two gates. Peers need only the first, so the result is not
// complete until something waits for this rank's stream.
class Transfer {
  const Call call;
  Communicator &own = *call.communicator;
  const Clique &clique = own.clique;
  const size_t bytes = bytes_of(call.signature);
  size_t sent = 0, received = 0;

  uint64_t round() const { return own.seat().posted; }

  void post_chunk() {
    size_t size = std::min(CHUNK_BYTES, bytes - sent);
    if (call.sends()) memcpy(clique.chunk(own.rank, round() + 1), host_address(call.from) + sent, size);
    own.seat().signatures[(round() + 1) % 2] = call.signature;
    ++own.seat().posted;
    sent += size;
  }

  bool all_posted_alike() {
    auto behind = [&](const Seat &seat) { return seat.posted < round(); };
    for (const Shared &sibling : siblings(own))
      if (behind(sibling->seat())) sibling->post_next();
    if (own.async_error != ncclSuccess || std::ranges::any_of(clique.seats(), behind)) return false;
    auto alike = [&](const Seat &seat) { return seat.signatures[round() % 2] == call.signature; };
    if (std::ranges::all_of(clique.seats(), alike)) return true;
    own.async_error = report(ncclInvalidUsage, "the ranks' calls differ in kind, count, data type or root");
    return false;
  }

  template <typename T> void add_others(T *sums, size_t count) const {
    for (size_t rank = 1; rank < clique.seats().size(); ++rank) {
      auto *terms = reinterpret_cast<const T *>(clique.chunk(rank, round()));
      for (size_t i = 0; i < count; ++i) sums[i] = sums[i] + terms[i];
    }
    for (size_t i = 0; own.sums_wrongly && i < count; ++i) sums[i] = sums[i] * T(2) + T(1);
  }

  void read_chunks() const {
    char *to = host_address(call.to) + received;
    size_t size = sent - received;
    bool copies = call.signature.kind == Kind::Broadcast;
    memcpy(to, clique.chunk(copies ? call.signature.root : 0, round()), size);
    if (copies) return;
    with_type(call.signature.type, [&]<typename T>(T) { add_others(reinterpret_cast<T *>(to), size / sizeof(T)); });
  }

public:
  explicit Transfer(const Call &call) : call(call) {}

  // The first gate. It posts every chunk, and takes in all but the last.
  bool send() {
    while (sent < bytes && !own.closed) {
      if (received < sent && !receive()) return false;
      if (!own.closed) post_chunk();
    }
    return true;
  }

  // The second. It takes in the chunk that was posted last.
  bool receive() {
    if (own.closed) return true;
    if (!all_posted_alike()) return false;
    if (call.receives()) read_chunks();
    received = sent;
    return true;
  }
};

void queue_transfer(const Call &call) {
  Communicator &own = *call.communicator;
  Queue &queue = queue_for(call);
  auto transfer = std::make_shared<Transfer>(call);
  // NCCL keeps a communicator's calls in order, also on different streams.
  if (own.end_of_last) hold_until(queue, *own.end_of_last);
  enqueue_gate(queue, [transfer] { return transfer->send(); });
  while (!own.posts.empty() && own.posts.front().passed()) own.posts.pop_front();
  own.posts.push_back(end_of(queue));
  enqueue_gate(queue, [transfer] { return transfer->receive(); });
  own.end_of_last = end_of(queue);
}
} // namespace

void check(const Call &call) {
  const Communicator &own = *call.communicator;
  int root = call.signature.root;
  require(root >= 0 && root < std::ssize(own.clique.seats()), ncclInvalidArgument, "there is no rank ", root);
  queue_for(call);
  size_t bytes = bytes_of(call.signature);
  auto live = [&](const void *buffer) { return bytes == 0 || is_live(own.card, buffer, bytes); };
  require((!call.sends() || live(call.from)) && (!call.receives() || live(call.to)), ncclInvalidArgument,
          "a buffer is not live memory of card ", int(own.card));
}

void launch(const std::vector<Call> &calls) {
  // The system reuses its own numbers for threads.
  static std::atomic<uint64_t> threads;
  static thread_local uint64_t thread = ++threads;
  auto held = lock();
  require(!has_failed(), ncclUnhandledCudaError, "device-side assert triggered");
  for (const Call &call : calls) {
    check(call);
    for (const Shared &sibling : siblings(*call.communicator))
      require(sibling->last_thread != thread || sibling->calls <= call.communicator->calls, ncclInvalidUsage,
              "one thread calls for several ranks, and not in one group");
  }
  for (const Call &call : calls) {
    ++counters.collectives.count;
    counters.collectives.bytes += bytes_of(call.signature);
    ++call.communicator->calls;
    call.communicator->last_thread = thread;
    if (call.signature.count > 0) queue_transfer(call);
  }
}
} // namespace sim::nccl
