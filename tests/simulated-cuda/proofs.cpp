// Commits faults that a real card would punish, and checks that the simulator does too.
// Each also has a correct form, which must pass.
#include "proofs.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

namespace at::cuda {
int warp_size();
}

constexpr int64_t CARD_BYTES = 1 << 20;

static void memory_faults() {
  expect_caught("the host reads a card's memory",
                [](bool faulty) { return *full(1, faulty ? FIRST : CPU).data_ptr<float>() == 1; });
  expect_caught("fresh memory is taken for zeros", [](bool faulty) {
    Tensor fresh = at::empty({4}, at::TensorOptions(FIRST));
    return holds(faulty ? fresh : fresh.zero_(), 0);
  });
  expect_caught("more memory than there is",
                [](bool faulty) { return at::empty({faulty ? 1L << 40 : 1}, at::TensorOptions(FIRST)).defined(); });
  expect_caught("a tensor with gaps leaves a full card", [](bool faulty) {
    Tensor table = full(1, FIRST, {4, 4});
    Tensor rest = at::empty({CARD_BYTES - 512}, at::TensorOptions(at::kByte).device(FIRST));
    return holds(table.select(faulty ? 1 : 0, 0), 1);
  });
  expect_caught("an event starts a context on another card", [](bool faulty) {
    c10::OptionalDeviceGuard guard(faulty ? std::nullopt : std::optional(SECOND));
    mark(current(SECOND));
    return !at::detail::getCUDAHooks().hasPrimaryContext(0);
  });
}

static void copy_faults() {
  expect_caught("a download is not waited for", [](bool faulty) {
    Tensor host = pinned(0).copy_(full(1, FIRST), /*non_blocking=*/true);
    full(2, FIRST).exp(); // Unrelated work must not hurry it.
    if (!faulty) mark(current(FIRST)).synchronize();
    return holds(host, 1);
  });
  expect_caught("a wait on the wrong card", [](bool faulty) {
    Tensor host = pinned(0).copy_(full(1, SECOND), true);
    mark(current(faulty ? FIRST : SECOND)).synchronize();
    return holds(host, 1);
  });
  expect_caught("a wait for too early an event", [](bool faulty) {
    Tensor source = full(1, FIRST), host = pinned(0);
    c10::Event before = mark(current(FIRST));
    host.copy_(source, true);
    faulty ? before.synchronize() : mark(current(FIRST)).synchronize();
    return holds(host, 1);
  });
  expect_caught("a staging buffer is refilled too soon", [](bool faulty) {
    Tensor buffer = pinned(1), card = buffer.to(FIRST, at::kFloat, true);
    if (!faulty) current(FIRST).synchronize();
    buffer.fill_(2);
    return holds(card, 1);
  });
}

static void stream_faults() {
  expect_caught("an upload is used on another stream", [](bool faulty) {
    c10::Stream other = side(FIRST);
    Tensor card = on(other, [] { return pinned(1).to(FIRST, at::kFloat, true); });
    if (!faulty) mark(other).block(current(FIRST));
    return holds(card.add(1), 2);
  });
  expect_caught("a kernel's result is read on another stream", [](bool faulty) {
    c10::Stream other = side(FIRST);
    Tensor sum = on(other, [] { return full(1, FIRST).add(1); });
    if (!faulty) mark(other).block(current(FIRST));
    return holds(sum.add(1), 3);
  });
  expect_caught("a kernel's input is overwritten on another stream", [](bool faulty) {
    c10::Stream other = side(FIRST);
    Tensor input = full(1, FIRST);
    current(FIRST).synchronize();
    Tensor sum = input.add(1);
    if (!faulty) mark(current(FIRST)).block(other);
    on(other, [&] { return input.fill_(5); });
    other.synchronize();
    return holds(sum, 2);
  });
  expect_caught("a tensor is freed while another stream reads it", [](bool faulty) {
    c10::Stream other = side(FIRST);
    Tensor input = full(1, FIRST);
    mark(current(FIRST)).block(other);
    Tensor sum = on(other, [&] { return input.add(1); });
    if (!faulty) input.record_stream(other);
    input.reset();
    holds(full(7, FIRST), 7);
    other.synchronize();
    return holds(sum, 2);
  });
}

// Queues a kernel that fails on the card, if `faulty`. The launch itself must succeed.
static void look_up(bool faulty) {
  Tensor table = full(1, FIRST), index = full(faulty ? 4 : 3, FIRST).to(at::kLong);
  try {
    table.index_select(0, index);
  } catch (const c10::Error &) {
    _exit(0);
  }
}

static void wait_and_ignore_errors() try { current(FIRST).synchronize(); } catch (const c10::Error &) {
}

static void sticky_faults() {
  expect_caught("a bad index fails at the next wait", [](bool faulty) {
    look_up(faulty);
    current(FIRST).synchronize();
    return true;
  });
  expect_caught("a program goes on after that", [](bool faulty) {
    look_up(faulty);
    wait_and_ignore_errors();
    return full(1, SECOND).defined();
  });
  expect_caught("a staging buffer is freed after that", [](bool faulty) {
    Tensor buffer = pinned(1), card = buffer.to(FIRST, at::kFloat, true);
    look_up(faulty);
    wait_and_ignore_errors();
    return true;
  });
}

static void operand_faults() {
  expect_caught("a sum of two cards",
                [](bool faulty) { return holds(full(1, FIRST).add(full(1, faulty ? SECOND : FIRST)), 2); });
  expect_caught("a host operand with an axis",
                [](bool faulty) { return holds(full(1, FIRST).add(faulty ? full(1, CPU, {1}) : full(1, CPU, {})), 2); });
  expect_caught("a join with a host tensor",
                [](bool faulty) { return holds(at::cat({full(1, FIRST), full(1, faulty ? CPU : FIRST)}), 1); });
  expect_caught("a product of integers", [](bool faulty) {
    Tensor one = full(1, FIRST, {1, 1}).to(faulty ? at::kLong : at::kFloat);
    return at::mm(one, one).defined();
  });
  expect_caught("Adam with its step on the host", [](bool faulty) {
    auto one = [] { return std::vector{full(1, FIRST)}; };
    at::_fused_adam_(one(), one(), one(), one(), {}, {full(1, faulty ? CPU : FIRST, {})}, 0.1, 0.9, 0.99, 0, 1e-8, false, false);
    return true;
  });
  expect_caught("SGD with a gradient that is laid out otherwise", [](bool faulty) {
    Tensor gradient = full(1, FIRST, {2, 2});
    at::_fused_sgd_({full(1, FIRST, {2, 2})}, {faulty ? gradient.t() : gradient}, {}, 0, 0, 0.1, 0, false, false, false);
    return true;
  });
}

int main() {
  setbuf(stdout, nullptr);
  setenv("SIM_CUDA_BYTES", std::to_string(CARD_BYTES).c_str(), true);
  at::cuda::warp_size();
  memory_faults();
  copy_faults();
  stream_faults();
  sticky_faults();
  operand_faults();
  nccl_faults();
  printf("%d passed, %d failed\n", proven, missed);
  return missed > 0;
}
