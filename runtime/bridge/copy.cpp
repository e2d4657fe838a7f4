// Copies that do not block, the events that wait for them, and libtorch's thread pool.
#include "bridge.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

// Queues `to[i].copy_(from[i])` on the current stream; on one GPU that is a few kernels in all.
// With MPS it blocks, since events are recorded only on CUDA.
extern "C" char *tt_queue_copies(const at::Tensor *const *to, const at::Tensor *const *from, size_t count) {
  return guarded([&] {
    std::vector<at::Tensor> targets, sources;
    bool mps = false;
    for (size_t i = 0; i < count; ++i) {
      mps |= to[i]->is_mps() || from[i]->is_mps();
      targets.push_back(*to[i]);
      sources.push_back(*from[i]);
    }
    if (count > 0) at::_foreach_copy_(targets, sources, /*non_blocking=*/!mps);
  });
}

// Marks the end of what the calling thread's current stream on `device` has queued.
extern "C" char *tt_event_record(RawDevice raw, c10::Event **out) {
  return guarded([&] {
    c10::Device device = raw;
    auto event = std::make_unique<c10::Event>(device.type());
    event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    *out = event.release();
  });
}

extern "C" char *tt_event_wait(const c10::Event *event) {
  return guarded([&] { event->synchronize(); });
}

extern "C" void tt_event_free(c10::Event *event) { delete event; }

// Calls `work` once on each of up to `threads` of libtorch's threads, where its kernels run serially.
extern "C" char *tt_on_threads(int64_t threads, void (*work)(const void *), const void *context) {
  return guarded([&] { at::parallel_for(0, threads, 1, [&](int64_t, int64_t) { work(context); }); });
}

extern "C" void tt_dismiss_threads() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}
