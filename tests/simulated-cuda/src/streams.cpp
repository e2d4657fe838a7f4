#include "streams.h"

#include <span>

namespace sim {
// A real stream's queue is finite too.
constexpr size_t MAX_QUEUED = 4096;

static std::span<Queue> queues(DeviceIndex card) {
  static auto *all = new Queue[MAX_CARDS][1 + POOLED_STREAMS];
  return all[resolve(card)];
}

Queue &queue_of(c10::Stream stream) { return queues(stream.device_index())[stream.id()]; }
Queue &current_queue(DeviceIndex card) { return queues(card)[current_streams[resolve(card)]]; }

Mark end_of(Queue &queue) {
  auto held = lock();
  return {&queue, queue.done + queue.tasks.size()};
}

size_t queued_tasks(DeviceIndex card) {
  auto held = lock();
  size_t count = 0;
  for (Queue &queue : queues(card)) count += queue.tasks.size();
  return count;
}

void enqueue(Queue &queue, std::function<void()> task) {
  auto held = lock();
  queue.tasks.push_back(std::move(task));
  if (queue.tasks.size() > MAX_QUEUED) reach({&queue, queue.done + 1});
}

void hold_until(Queue &waiter, Mark mark) {
  auto held = lock();
  if (mark.queue != &waiter && !mark.passed()) enqueue(waiter, [mark] { reach(mark); });
}

void reach(Mark mark) {
  auto held = lock();
  for (Queue &queue = *mark.queue; !mark.passed();) {
    auto task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    ++queue.done;
    try {
      if (!has_failed()) task();
    } catch (const c10::Error &error) {
      fail_for_good(error.what_without_backtrace());
    } catch (const std::exception &error) {
      fail_for_good(error.what());
    }
  }
}

void drain(DeviceIndex card) {
  for (Queue &queue : queues(card)) reach(end_of(queue));
}

static void count_wait() {
  auto held = lock();
  size_t busy = 0;
  for (DeviceIndex card = 0; card < card_count(); ++card) busy += queued_tasks(card) > 0;
  counters.busy_cards = std::max<size_t>(counters.busy_cards, busy);
  ++counters.waits;
}

void synchronize(Mark mark) {
  count_wait();
  reach(mark);
  throw_if_failed();
}

void synchronize(DeviceIndex card) {
  count_wait();
  drain(card);
  throw_if_failed();
}

bool poll(Mark mark) {
  auto held = lock();
  throw_if_failed();
  bool passed = mark.passed();
  reach(mark);
  return passed;
}
} // namespace sim
