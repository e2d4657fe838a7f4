// A caching allocator with libtorch's rules: a freed block is reused at once by the stream that it was
// allocated on, unless another stream was recorded on it.
#include "memory.h"

#include <map>
#include <set>

namespace sim {
namespace {
constexpr size_t GRANULE = 512;

struct Block {
  char *address;
  size_t size;
  DeviceIndex card;
  Queue *home;
  std::set<Queue *> users;
};

struct Pool {
  std::multimap<std::pair<Queue *, size_t>, char *> cache;
  // Freed blocks, with the points that their other streams must pass first.
  std::vector<std::pair<Block, std::vector<Mark>>> retiring;
  size_t allocated = 0, reserved = 0, peak = 0;

  void keep(const Block &block) {
    enqueue(*block.home, [bytes = host_address(block.address), size = block.size] { poison(bytes, size); });
    cache.insert({{block.home, block.size}, block.address});
  }

  void keep_retired() {
    std::erase_if(retiring, [&](const auto &entry) {
      bool retired = std::ranges::all_of(entry.second, &Mark::passed);
      if (retired) keep(entry.first);
      return retired;
    });
  }

  // Giving memory back to the driver waits for all queued work.
  void empty() {
    if (cache.empty() && retiring.empty()) return;
    for (DeviceIndex card = 0; card < card_count(); ++card) drain(card);
    for (auto &[block, marks] : std::exchange(retiring, {})) cache.insert({{block.home, block.size}, block.address});
    for (auto &[key, address] : std::exchange(cache, {})) {
      free(host_address(address));
      reserved -= key.second;
    }
  }

  // Null if the card is full.
  char *take(Queue *home, size_t size) {
    keep_retired();
    if (auto cached = cache.find({home, size}); cached != cache.end()) return cache.extract(cached).mapped();
    throw_if_failed();
    if (reserved + size > card_bytes()) empty();
    void *bytes = reserved + size > card_bytes() ? nullptr : aligned_alloc(GRANULE, size);
    if (!bytes) return nullptr;
    reserved += size;
    return card_address(poison(bytes, size));
  }
};

auto *const pools = new Pool[MAX_CARDS];
auto &live_blocks = *new std::map<uintptr_t, Block>;

struct CardAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    DeviceIndex card = resolve(-1);
    if (wanted == 0) return {nullptr, nullptr, &release, {kCUDA, card}};
    start_context(card);
    auto held = lock();
    Pool &pool = pools[card];
    Queue *home = &current_queue(card);
    size_t size = (std::min(wanted, card_bytes() + 1) + GRANULE - 1) / GRANULE * GRANULE;
    char *address = pool.take(home, size);
    TORCH_CHECK_WITH(OutOfMemoryError, address, "CUDA out of memory. Tried to allocate ", wanted, " bytes. GPU ",
                     int(card), " has a total capacity of ", card_bytes(), " bytes of which ",
                     card_bytes() - pool.reserved, " bytes is free.");
    pool.allocated += size;
    pool.peak = std::max(pool.peak, pool.allocated);
    live_blocks[uintptr_t(address)] = {address, size, card, home, {}};
    return {address, address, &release, {kCUDA, card}};
  }

  static void release(void *address) {
    if (!address) return;
    auto held = lock();
    Block block = std::move(live_blocks.extract(uintptr_t(address)).mapped());
    Pool &pool = pools[block.card];
    pool.allocated -= block.size;
    if (block.users.empty()) return pool.keep(block);
    // libtorch's records an event here, and so throws, from what is usually a destructor.
    throw_if_failed();
    std::vector<Mark> marks;
    for (Queue *user : block.users) marks.push_back(end_of(*user));
    pool.retiring.emplace_back(std::move(block), std::move(marks));
  }

  void emptyCache(c10::MempoolId_t) override {
    auto held = lock();
    for (DeviceIndex card = 0; card < card_count(); ++card) pools[card].empty();
    throw_if_failed();
  }

  // Like libtorch's, it ignores a pointer with another deleter.
  void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
    if (!data || data.get_deleter() != &release) return;
    auto held = lock();
    Block &block = live_blocks.at(uintptr_t(data.get()));
    if (&queue_of(stream) != block.home) block.users.insert(&queue_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex card) override {
    TORCH_CHECK(started && card >= 0 && card < card_count(), "Invalid device argument: did you call init?");
    auto held = lock();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = pools[card].allocated;
    stats.allocated_bytes[0].peak = pools[card].peak;
    stats.reserved_bytes[0].current = pools[card].reserved;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex card) override {
    start_context(card);
    throw_if_failed();
    auto held = lock();
    return {card_bytes() - pools[resolve(card)].reserved, card_bytes()};
  }

  void resetPeakStats(DeviceIndex card) override {
    auto held = lock();
    pools[resolve(card)].peak = pools[resolve(card)].allocated;
  }

  void copy_data(void *to, const void *from, size_t size) const override {
    enqueue(current_queue(-1), [=] { memcpy(host_address(to), host_address(from), size); });
  }

  void resetAccumulatedStats(DeviceIndex) override {}
  bool initialized() override { return started; }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
};
} // namespace

c10::DeviceAllocator &card_allocator() {
  static auto &allocator = *new CardAllocator;
  return allocator;
}

bool is_live(DeviceIndex card, const void *address, size_t size) {
  auto held = lock();
  auto *entry = entry_at(live_blocks, address);
  if (!entry || entry->second.card != card || size > entry->second.size) return false;
  return uintptr_t(address) - entry->first <= entry->second.size - size;
}

void expect_live(const c10::Storage &storage) {
  TORCH_CHECK(storage.nbytes() == 0 || is_live(storage.device().index(), storage.data(), storage.nbytes()),
              "CUDA error: an illegal memory access was encountered (no live memory of ", storage.device(), ")");
}
} // namespace sim
