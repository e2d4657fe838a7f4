// A card's streams: copies that do not block, the events that wait for them, and what is current.
#include "bridge.h"

#include <ATen/ops/_foreach_copy.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

static c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

// `sys::stream::Stream`.
struct Stream {
  c10::StreamId id;
  RawDevice device;

  operator c10::Stream() const { return c10::Stream(c10::Stream::UNSAFE, device, id); }
};
static_assert(sizeof(Stream) == 16 && offsetof(Stream, device) == 8);

// Queues `to[i].copy_(from[i])` on the current stream; on one card that is a few kernels in all.
extern "C" char *tt_queue_copies(const at::Tensor *const *to, const at::Tensor *const *from, size_t count) {
  return guarded([&] {
    std::vector<at::Tensor> targets, sources;
    for (size_t i = 0; i < count; ++i) {
      // Only CUDA has events to wait for, and its kernel for lists lacks one dtype.
      bool mps = to[i]->is_mps() || from[i]->is_mps();
      if (mps || to[i]->scalar_type() == at::kComplexHalf || from[i]->scalar_type() == at::kComplexHalf) {
        to[i]->copy_(*from[i], /*non_blocking=*/!mps);
      } else {
        targets.push_back(*to[i]);
        sources.push_back(*from[i]);
      }
    }
    if (!targets.empty()) at::_foreach_copy_(targets, sources, /*non_blocking=*/true);
  });
}

// The calling thread's current stream on `device`, or else one from libtorch's pool.
extern "C" char *tt_stream(RawDevice device, bool pooled, Stream *out) {
  return guarded([&] { *out = {(pooled ? cuda().getStreamFromGlobalPool(device) : cuda().getStream(device)).id(), device}; });
}

extern "C" char *tt_stream_exchange(Stream *stream) {
  return guarded([&] { stream->id = cuda().exchangeStream(*stream).id(); });
}

// The stream as CUDA knows it.
extern "C" char *tt_stream_native(const Stream *stream, void **out) {
  return guarded([&] { *out = c10::Stream(*stream).native_handle(); });
}

extern "C" char *tt_record_stream(const at::Tensor *tensor, const Stream *stream) {
  return guarded([&] { tensor->record_stream(*stream); });
}

extern "C" char *tt_current_card(int8_t *index) {
  return guarded([&] { *index = cuda().getDevice().index(); });
}

// Unlike `setDevice`, this starts no context on a card that has none.
extern "C" char *tt_set_current_card(RawDevice device) {
  return guarded([&] { cuda().uncheckedSetDevice(device); });
}

// libtorch 2.11 changes to an event's card and then back with `setDevice`, which starts a context on the
// card that was current. The guards make that the event's own.
extern "C" char *tt_event_record(const Stream *stream, c10::Event **out) {
  return guarded([&] {
    c10::DeviceGuard guard(stream->device);
    auto event = std::make_unique<c10::Event>(c10::kCUDA);
    event->record(*stream);
    *out = event.release();
  });
}

extern "C" char *tt_event_free(c10::Event *event) {
  return guarded([&] {
    c10::DeviceGuard guard(event->device());
    delete event;
  });
}

extern "C" char *tt_event_block(const c10::Event *event, const Stream *stream) {
  return guarded([&] {
    c10::DeviceGuard guard(stream->device);
    event->block(*stream);
  });
}

extern "C" char *tt_event_query(const c10::Event *event, bool *passed) {
  return guarded([&] { *passed = event->query(); });
}

extern "C" char *tt_event_wait(const c10::Event *event) {
  return guarded([&] { event->synchronize(); });
}
