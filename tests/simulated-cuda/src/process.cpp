#include "process.h"

#include <c10/util/Exception.h>

namespace sim {
static size_t setting(const char *name, size_t otherwise) {
  const char *text = getenv(name);
  return text && *text ? strtoull(text, nullptr, 0) : otherwise;
}

// As with the driver, the list ends at the first entry that names no card.
static int visible_cards() {
  int present = std::min<size_t>(setting("SIM_CUDA_DEVICES", 3), MAX_CARDS), count = 0;
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return present;
  for (char *end; isdigit(*list) && strtol(list, &end, 10) < present; list = end + (*end == ',')) ++count;
  return std::min(count, present);
}

int card_count() {
  static const int count = visible_cards();
  return count;
}

size_t card_bytes() {
  static const size_t bytes = setting("SIM_CUDA_BYTES", size_t{4} << 30);
  return bytes;
}

size_t trace_level() {
  static const size_t level = setting("SIM_CUDA_TRACE", 0);
  return level;
}

std::unique_lock<std::recursive_mutex> lock() {
  static auto &mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

DeviceIndex resolve(DeviceIndex card) {
  TORCH_CHECK(card_count() > 0, "No CUDA GPUs are available");
  TORCH_CHECK(card < card_count(), "CUDA error: invalid device ordinal");
  return card < 0 ? current_card : card;
}

static std::atomic<bool> contexts[MAX_CARDS];

void start_context(DeviceIndex card) { contexts[resolve(card)] = true; }
bool has_context(DeviceIndex card) { return contexts[resolve(card)]; }

static std::atomic<const std::string *> failure;

void fail_for_good(std::string reason) { failure = new std::string(std::move(reason)); }
bool has_failed() { return failure; }

void throw_if_failed() {
  TORCH_CHECK(!has_failed(), "CUDA error: device-side assert triggered\n", *failure.load());
}
} // namespace sim
