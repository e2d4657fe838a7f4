#include "streams.h"

#include <span>
#include <thread>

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

static void push(Queue &queue, Task task) {
  auto held = lock();
  queue.tasks.push_back(std::move(task));
  if (queue.tasks.size() <= MAX_QUEUED) return;
  Mark oldest{&queue, queue.done + 1};
  held.unlock();
  reach(oldest);
}

void enqueue(Queue &queue, std::function<void()> work) { push(queue, {std::move(work), {}}); }
void enqueue_gate(Queue &queue, std::function<bool()> gate) { push(queue, {{}, std::move(gate)}); }

void hold_until(Queue &waiter, Mark mark) {
  auto held = lock();
  if (mark.queue != &waiter && !mark.passed()) enqueue_gate(waiter, [mark] { return advance(mark); });
}

static bool may_go_on(Queue &queue) {
  auto &gate = queue.tasks.front().gate;
  if (std::exchange(queue.at_gate, true)) return false;
  bool open = !gate || has_failed() || gate();
  queue.at_gate = false;
  return open;
}

bool advance(Mark mark) {
  auto held = lock();
  for (Queue &queue = *mark.queue; !mark.passed() && may_go_on(queue);) {
    auto work = std::move(queue.tasks.front().work);
    queue.tasks.pop_front();
    ++queue.done;
    try {
      if (work && !has_failed()) work();
    } catch (const c10::Error &error) {
      fail_for_good(error.what_without_backtrace());
    } catch (const std::exception &error) {
      fail_for_good(error.what());
    }
  }
  return mark.passed();
}

void Backoff::pause() const {
  using namespace std::chrono_literals;
  auto waited = std::chrono::steady_clock::now() - start;
  if (waited < 50us) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 8, 1ms));
}

void reach(Mark mark) {
  for (Backoff backoff; !advance(mark);) backoff.pause();
}

void drain(DeviceIndex card) {
  std::vector<Mark> ends;
  for (Queue &queue : queues(card)) ends.push_back(end_of(queue));
  for (Backoff backoff; std::ranges::count_if(ends, advance) < std::ssize(ends);) backoff.pause();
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
  advance(mark);
  return passed;
}
} // namespace sim
