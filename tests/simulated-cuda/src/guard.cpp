// The current card and stream, and events: what libtorch calls a device guard's implementation.
#include "memory.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

namespace sim {
namespace {
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return card_count(); }
  Device getDevice() const override { return {kCUDA, resolve(-1)}; }

  // Changing to a card starts a context there, except where a guard restores the one before.
  void setDevice(Device device) const override {
    if (resolve(device.index()) != current_card) start_context(device.index());
    current_card = resolve(device.index());
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < card_count()) current_card = device.index();
  }

  static c10::Stream stream(Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kCUDA, resolve(device.index())}, id);
  }
  c10::Stream getStream(Device device) const override {
    return stream(device, current_streams[resolve(device.index())]);
  }
  c10::Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(Device device, int) const override { return getStreamFromGlobalPool(device, false); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<size_t> handed_out[MAX_CARDS];
    start_context(device.index());
    return stream(device, 1 + handed_out[resolve(device.index())]++ % POOLED_STREAMS);
  }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(current_streams[resolve(to.device_index())], to.id()));
  }
  // As with CUDA, the handle of every card's default stream is null.
  void *getStreamNativeHandle(c10::Stream stream) const override { return stream.id() ? &queue_of(stream) : nullptr; }
  bool queryStream(const c10::Stream &stream) const override { return poll(end_of(queue_of(stream))); }
  void synchronizeStream(const c10::Stream &stream) const override { synchronize(end_of(queue_of(stream))); }
  void synchronizeDevice(DeviceIndex card) const override {
    visit(card);
    synchronize(card);
  }
#if TORCH_VERSION_MINOR >= 16
  void waitStream(const c10::Stream &waiter, const c10::Stream &source) const override {
    hold_until(queue_of(waiter), end_of(queue_of(source)));
  }
#endif
  void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
    card_allocator().recordStream(data, stream);
  }

  // libtorch 2.11 changes to an event's card and back with `setDevice`, so both get a context.
  static void visit(DeviceIndex card) {
    start_context(card);
    start_context(current_card);
  }
  static Mark &mark(void *event) { return *static_cast<Mark *>(event); }

  void record(void **event, const c10::Stream &stream, DeviceIndex card, c10::EventFlag) const override {
    TORCH_CHECK(card == -1 || card == stream.device_index(), "Event device index ", int(card),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    visit(stream.device_index());
    throw_if_failed();
    if (!*event) *event = new Mark;
    mark(*event) = end_of(queue_of(stream));
  }
  void block(void *event, const c10::Stream &stream) const override {
    if (!event) return;
    visit(stream.device_index());
    hold_until(queue_of(stream), mark(event));
  }
  bool queryEvent(void *event) const override { return !event || poll(mark(event)); }
  void synchronizeEvent(void *event) const override {
    if (event) synchronize(mark(event));
  }
  void destroyEvent(void *event, DeviceIndex card) const noexcept override {
    if (!event) return;
    visit(card);
    delete &mark(event);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
} // namespace
} // namespace sim
