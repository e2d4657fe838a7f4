// Streams, which do their work as late as they may: only when something waits for it.
#pragma once

#include "process.h"

#include <c10/core/Stream.h>

#include <deque>
#include <functional>

namespace sim {
// Stream 0 is a card's default one, and the others are its pool.
constexpr int POOLED_STREAMS = 32;

struct Queue {
  std::deque<std::function<void()>> tasks;
  uint64_t done = 0;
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

void enqueue(Queue &queue, std::function<void()> task);

// Holds back what `waiter` accepts from now on, until `mark` has passed.
void hold_until(Queue &waiter, Mark mark);

// Does the work up to `mark`, or all the work of a card.
void reach(Mark mark);
void drain(DeviceIndex card);

// The same, as a wait that the program asked for. It is counted, and reports a sticky error.
void synchronize(Mark mark);
void synchronize(DeviceIndex card);

// Whether `mark` has passed. It has by the next call, so that polling ends.
bool poll(Mark mark);
} // namespace sim
