// libtorch's thread pool.
#include "bridge.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <dlfcn.h>

// Calls `work` once on each of up to `threads` of libtorch's threads, where its kernels run serially. It gets
// the thread's number.
//
// `at::parallel_for` is compiled into its caller, and is serial without `-fopenmp`. An iterator's loop is
// compiled into libtorch.
extern "C" char *tt_on_threads(int64_t threads, void (*work)(const void *, size_t), const void *context) {
  return guarded([&] {
    if (threads < 2) return work(context, 0);
    at::TensorBase turns = at::detail::empty_cpu({std::min<int64_t>(threads, at::get_num_threads())}, at::kByte);
    auto loop = [&](char **, const int64_t *, int64_t, int64_t) { work(context, at::get_thread_num()); };
    at::TensorIteratorConfig().add_const_input(turns).build().for_each(loop, /*grain_size=*/1);
  });
}

extern "C" void tt_dismiss_threads() noexcept {
  constexpr int OMP_PAUSE_SOFT = 1;
  static auto *pause = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause) pause(OMP_PAUSE_SOFT);
}
