// Streams, which do their work as late as they may: only when something waits for it.
#pragma once

#include "process.h"

#include <c10/core/Stream.h>

#include <chrono>
#include <deque>
#include <functional>

namespace sim {
// Stream 0 is a card's default one, and the others are its pool.
constexpr int POOLED_STREAMS = 32;

// A task has one of the two. A gate stops its stream until it returns true, and must not block or throw.
struct Task {
  std::function<void()> work;
  std::function<bool()> gate;
};

struct Queue {
  std::deque<Task> tasks;
  uint64_t done = 0;
  // Set while its gate is tried, since that may lead through other streams back to this one.
  bool at_gate = false;
};

// A point in a stream. It is also what an event holds.
struct Mark {
  Queue *queue;
  uint64_t position;

  bool passed() const { return queue->done >= position; }
};

inline thread_local c10::StreamId current_streams[MAX_CARDS];

Queue &queue_of(c10::Stream stream);
Queue &current_queue(DeviceIndex card);
Mark end_of(Queue &queue);

// How many tasks the streams of `card` have accepted and not done.
size_t queued_tasks(DeviceIndex card);

void enqueue(Queue &queue, std::function<void()> work);
void enqueue_gate(Queue &queue, std::function<bool()> gate);

// Holds back what `waiter` accepts from now on, until `mark` has passed.
void hold_until(Queue &waiter, Mark mark);

// Does the work up to `mark`, or up to a gate that stays shut. Returns whether `mark` has passed.
bool advance(Mark mark);

// Pauses between the tries of one wait. They grow with the wait, up to 1 ms.
class Backoff {
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

public:
  void pause() const;
};

// Does the work up to `mark`, or all the work of a card. At a shut gate it waits, and leaves the lock free
// unless its caller holds it.
void reach(Mark mark);
void drain(DeviceIndex card);

// The same, as a wait that the program asked for. It is counted, and reports a sticky error.
void synchronize(Mark mark);
void synchronize(DeviceIndex card);

// Whether `mark` has passed. It has by the next call, so that polling ends, unless a gate stays shut.
bool poll(Mark mark);
} // namespace sim
