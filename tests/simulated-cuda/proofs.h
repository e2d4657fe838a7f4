// What the proofs share: small tensors, streams, and running a fault beside its correct form.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <sys/wait.h>
#include <unistd.h>

using at::Tensor;

inline const c10::Device CPU("cpu"), FIRST("cuda:0"), SECOND("cuda:1");

inline Tensor full(float value, c10::Device device, at::IntArrayRef sizes = {4}) {
  return at::full(sizes, value, at::TensorOptions(at::kFloat).device(device));
}
inline Tensor pinned(float value) { return full(value, CPU).pin_memory(); }
inline bool holds(const Tensor &tensor, float value) { return *tensor.cpu().data_ptr<float>() == value; }
inline c10::Stream current(c10::Device device) { return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device); }
inline c10::Stream side(c10::Device device) { return c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(device); }

template <typename Body> Tensor on(c10::Stream stream, Body body) {
  c10::StreamGuard guard(stream);
  return body();
}

inline c10::Event mark(c10::Stream stream) {
  c10::Event event(at::kCUDA);
  event.record(stream);
  return event;
}

// Runs `body` in a child process, which may crash. Returns whether its result was right, and else says why not.
template <typename Body> bool works(Body body, bool faulty) {
  if (pid_t child = fork()) {
    int status;
    waitpid(child, &status, 0);
    if (WIFSIGNALED(status)) puts(strsignal(WTERMSIG(status)));
    // A hang that only a proof's alarm ends is a failure of either form.
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM ? faulty : status == 0;
  }
  if (faulty) close(STDERR_FILENO);
  try {
    if (body(faulty)) _exit(0);
    puts("a wrong result");
  } catch (const c10::Error &error) {
    const char *message = error.what_without_backtrace();
    printf("%.*s\n", std::min<int>(60, strcspn(message, "\n")), message);
  }
  _exit(1);
}

inline int proven = 0, missed = 0;

template <typename Body> void expect_caught(const char *name, Body body) {
  printf("%s: ", name);
  bool caught = !works(body, true);
  if (!caught) puts("NOT CAUGHT");
  bool accepted = works(body, false);
  if (!accepted) puts("    THAT WAS THE CORRECT FORM");
  ++(caught && accepted ? proven : missed);
}

void nccl_faults();
