// The proofs for the stand-in of NCCL.
#include "proofs.h"

#include <ATen/ops/arange.h>

#include <nccl.h>
#include <sys/prctl.h>

#include <future>
#include <thread>

using namespace std::chrono_literals;

extern "C" size_t simcuda_counter(const char *name);

static const c10::Device THIRD("cuda:2");

static void ok(ncclResult_t result) { TORCH_CHECK(result == ncclSuccess, ncclGetLastError(nullptr)); }
static cudaStream_t handle(c10::Stream stream) { return static_cast<cudaStream_t>(stream.native_handle()); }

static ncclUniqueId new_id() {
  ncclUniqueId id;
  ok(ncclGetUniqueId(&id));
  return id;
}

// One rank, with a stream of its own and a tensor that holds its number plus 1.
struct Rank {
  c10::Device card;
  c10::Stream stream = side(card);
  Tensor data;
  ncclComm_t communicator;

  Rank(c10::Device card) : card(card) {}

  void join(ncclUniqueId id, int ranks, int rank) {
    alarm(60); // No proof may hang.
    c10::StreamGuard guard(stream);
    data = full(rank + 1, card);
    ok(ncclCommInitRank(&communicator, ranks, id, rank));
  }
  void sum(ncclDataType_t type = ncclFloat32) {
    ok(ncclAllReduce(data.data_ptr(), data.data_ptr(), data.numel(), type, ncclSum, communicator, handle(stream)));
  }
  void reduce(int root) {
    ok(ncclReduce(data.data_ptr(), data.data_ptr(), data.numel(), ncclFloat32, ncclSum, root, communicator,
                  handle(stream)));
  }
  void broadcast(int root) {
    ok(ncclBroadcast(data.data_ptr(), data.data_ptr(), data.nbytes(), ncclUint8, root, communicator, handle(stream)));
  }
  Tensor result() const { return on(stream, [&] { return data.cpu().to(at::kFloat); }); }
  bool gets(float value) const { return holds(result(), value); }
};
using Ranks = std::vector<Rank>;

template <typename Body> static void grouped(Ranks &ranks, Body body) {
  ok(ncclGroupStart());
  for (size_t rank = 0; rank < ranks.size(); ++rank) body(ranks[rank], rank);
  ok(ncclGroupEnd());
}

static Ranks joined(Ranks ranks = {FIRST, SECOND}) {
  grouped(ranks, [&, id = new_id()](Rank &rank, int number) { rank.join(id, ranks.size(), number); });
  return ranks;
}

static void sum(Ranks &ranks) { grouped(ranks, [](Rank &rank, int) { rank.sum(); }); }

// Whether `rank` gets `value`, while a watchdog aborts it on an error or after `patience`.
static bool gets_in_time(Rank &rank, float value, std::chrono::milliseconds patience) {
  auto result = std::async(std::launch::async, [&] { return rank.gets(value); });
  ncclResult_t error = ncclSuccess;
  for (; error == ncclSuccess && patience > 0ms; patience -= 1ms) {
    if (result.wait_for(1ms) == std::future_status::ready) return result.get();
    ok(ncclCommGetAsyncError(rank.communicator, &error));
  }
  ok(ncclCommAbort(rank.communicator));
  // The wait must end, with no sticky error and nothing written. Else the fault does not count as caught.
  try {
    if (result.get() || !rank.gets(1)) return true;
  } catch (const c10::Error &) {
    return true;
  }
  puts(error == ncclSuccess ? "a hang, until the abort" : ncclGetLastError(nullptr));
  _exit(1);
}

static void order_faults() {
  expect_caught("a collective does not wait for its input", [](bool faulty) {
    Ranks ranks = joined();
    ranks[1].stream.synchronize();
    ranks[1].data.add_(10);
    if (!faulty) mark(current(SECOND)).block(ranks[1].stream);
    sum(ranks);
    return ranks[0].gets(13);
  });
  expect_caught("a collective is waited for on one card only", [](bool faulty) {
    Ranks ranks = joined();
    sum(ranks);
    ranks[0].stream.synchronize();
    if (!faulty) mark(ranks[1].stream).block(current(SECOND));
    return holds(ranks[1].data, 3);
  });
  expect_caught("an event is recorded before the outer group ends", [](bool faulty) {
    Ranks ranks = joined();
    ok(ncclGroupStart());
    sum(ranks);
    c10::Event early = mark(ranks[0].stream);
    ok(ncclGroupEnd());
    faulty ? early.synchronize() : ranks[0].stream.synchronize();
    return holds(ranks[0].data, 3);
  });
  expect_caught("one thread calls for two ranks with no group", [](bool faulty) {
    Ranks ranks = joined();
    ranks[0].sum();
    if (faulty) ranks[1].sum();
    auto late = std::async(std::launch::async, [&] { std::this_thread::sleep_for(20ms), ranks[1].sum(); });
    return ranks[0].gets(3);
  });
}

static void argument_faults() {
  expect_caught("a collective on another card's stream", [](bool faulty) {
    Ranks ranks = joined();
    ranks[1].stream.synchronize();
    ranks[1].stream = faulty ? side(FIRST) : current(SECOND);
    sum(ranks);
    return ranks[0].gets(3);
  });
  expect_caught("a collective on another card's memory", [](bool faulty) {
    Ranks ranks = joined();
    ranks[1].data = full(1, faulty ? FIRST : SECOND);
    sum(ranks);
    return true;
  });
  expect_caught("a collective goes past its buffer", [](bool faulty) {
    Ranks ranks = joined({FIRST});
    ranks[0].data = full(1, FIRST, {128});
    ranks[0].sum(faulty ? ncclFloat64 : ncclFloat32);
    return true;
  });
  expect_caught("a buffer is freed before the group ends", [](bool faulty) {
    Ranks ranks = joined({FIRST});
    grouped(ranks, [&](Rank &rank, int) {
      rank.sum();
      if (faulty) rank.data.reset();
    });
    return true;
  });
  expect_caught("two ranks on one card", [](bool faulty) { return !joined({FIRST, faulty ? FIRST : SECOND}).empty(); });
  for (auto close : {ncclCommAbort, ncclCommDestroy})
    expect_caught(close == ncclCommAbort ? "a call after an abort" : "a call after a destroy", [&](bool faulty) {
      Ranks ranks = joined();
      sum(ranks);
      for (Rank &rank : ranks) ok(close(rank.communicator));
      if (faulty) sum(ranks);
      return ranks[0].gets(close == ncclCommAbort ? 1 : 3);
    });
}

static void agreement_faults() {
  auto differ = [](const char *name, void (*call)(Rank &, bool odd)) {
    expect_caught(name, [&](bool faulty) {
      Ranks ranks = joined();
      grouped(ranks, [&](Rank &rank, int number) { call(rank, faulty && number == 1); });
      return gets_in_time(ranks[0], 3, 30s);
    });
  };
  differ("ranks differ in kind", [](Rank &rank, bool odd) { odd ? rank.reduce(0) : rank.sum(); });
  differ("ranks differ in root", [](Rank &rank, bool odd) { rank.reduce(odd); });
  differ("ranks differ in dtype", [](Rank &rank, bool odd) { rank.sum(odd ? ncclFloat16 : ncclFloat32); });
  differ("ranks differ in count", [](Rank &rank, bool odd) {
    rank.data = rank.data.narrow(0, 0, odd ? 3 : 4);
    rank.sum();
  });
}

static void result_faults() {
  expect_caught("a reduction is read where it is not the root", [](bool faulty) {
    Ranks ranks = joined({FIRST, SECOND, THIRD});
    grouped(ranks, [](Rank &rank, int) { rank.reduce(1); });
    if (!faulty) grouped(ranks, [](Rank &rank, int) { rank.broadcast(1); });
    return faulty ? !ranks[2].gets(3) : ranks[2].gets(6);
  });
  expect_caught("a sum is taken to be exact", [](bool faulty) {
    // 256 + 1 + 1 is 256 in bfloat16, if they are added in this order.
    Ranks ranks = joined({FIRST, SECOND, THIRD});
    grouped(ranks, [&](Rank &rank, int number) {
      rank.data = on(rank.stream, [&] { return full(number ? 1 : 256, rank.card).to(faulty ? at::kBFloat16 : at::kHalf); });
      rank.sum(faulty ? ncclBfloat16 : ncclFloat16);
    });
    return std::ranges::any_of(ranks, [](Rank &rank) { return rank.gets(258); });
  });
  for (const char *defect : {"broken", "wrong", "old"})
    expect_caught(c10::str("SIM_NCCL=", defect).c_str(), [&](bool faulty) {
      if (faulty) setenv("SIM_NCCL", defect, true);
      int version;
      ok(ncclGetVersion(&version));
      Ranks ranks = joined();
      sum(ranks);
      return version == NCCL_VERSION_CODE && ranks[0].gets(3) && simcuda_counter("nccl_communicators") == 2 &&
             simcuda_counter("nccl_calls") == 2 && simcuda_counter("nccl_bytes") == 32;
    });
}

// Runs `first` as rank 0 in this process, and `second` as rank 1 in another, which then idles until this one ends.
template <typename First, typename Second> static bool in_two_processes(c10::Device card, First first, Second second) {
  setenv("SIM_CUDA_BYTES", "0x4000000", true);
  ncclUniqueId id = new_id();
  bool is_first = fork();
  if (!is_first) prctl(PR_SET_PDEATHSIG, SIGKILL), close(STDOUT_FILENO);
  Rank rank(is_first ? FIRST : card);
  rank.join(id, 2, !is_first);
  if (is_first) return first(rank);
  second(rank);
  for (;;) pause();
}

static void process_faults() {
  expect_caught("two processes on one card", [](bool faulty) {
    return in_two_processes(faulty ? FIRST : SECOND, [](Rank &) { return true; }, [](Rank &) {});
  });
  expect_caught("a process stays away from a collective", [](bool faulty) {
    auto wait = [&](Rank &rank) {
      rank.sum();
      // A query must not block.
      rank.stream.query();
      return gets_in_time(rank, 3, faulty ? 100ms : 30s);
    };
    return in_two_processes(SECOND, wait, [&](Rank &rank) { faulty ? void() : rank.sum(); });
  });
  expect_caught("a process does not wait for its own stream", [](bool faulty) {
    // Several chunks and a rest, after many small calls.
    auto ramp = [](c10::Device device) { return at::arange(700'001, at::TensorOptions(at::kFloat).device(device)); };
    auto sum_ramp = [&](Rank &rank) {
      for (int call = 0; call < 3000; ++call) rank.broadcast(call % 2);
      rank.data = on(rank.stream, [&] { return ramp(rank.card); });
      rank.sum();
    };
    auto wait = [&](Rank &rank) {
      sum_ramp(rank);
      std::this_thread::sleep_for(100ms);
      return (faulty ? rank.data.cpu() : rank.result()).equal(ramp(CPU).mul(2)) && simcuda_counter("waits") == 1;
    };
    return in_two_processes(SECOND, wait, sum_ramp);
  });
}

void nccl_faults() {
  order_faults();
  argument_faults();
  agreement_faults();
  result_faults();
  process_faults();
}
