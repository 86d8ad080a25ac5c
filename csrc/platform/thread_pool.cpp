#include "platform/thread_pool.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <system_error>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "core/buffer.h"
#include "platform/machine.h"

namespace catlass {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the pause between two tokens.
constexpr auto kAwake = std::chrono::milliseconds(1);
// Spins before a waiting thread lets others have its CPU.
constexpr int kPatience = 512;
constexpr int64_t kAheadAtOnce = 1024;
constexpr size_t kMostRemembered = 4096;

// What all lanes together may read ahead, which should fit the L3 cache.
constexpr int64_t kMostAheadBytes = 8 << 20;
constexpr int kMostStepsAhead = 16;

using Plan = std::shared_ptr<const std::vector<Stretch>>;

void relax(int spins) {
  if (spins >= kPatience) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One thread, which serves one lane.
class alignas(2 * kCacheLine) Helper {
 public:
  explicit Helper(size_t lane) {
    std::thread([this, lane] { serve(lane); }).detach();
  }

  void offer(const ParallelStep& step, const Plan* next) {
    task_ = step.task;
    task_state_ = step.state;
    next_ = next;
    // A plain store, so that the offers to many threads travel at the same time.
    state_.store(kOffered, std::memory_order_release);
  }

  // A fence must lie between the offer and this.
  void wake() {
    if (is_asleep_.load(std::memory_order_relaxed)) os::wake_sleeper(state_);
  }

  // Returns when the lane has run. If the thread has not started on it, the caller does.
  void finish(size_t lane) {
    int offered = kOffered;
    if (state_.load(std::memory_order_relaxed) == kOffered && state_.compare_exchange_strong(offered, kIdle))
      return task_(task_state_, lane);
    for (int spins = 0; state_.load(std::memory_order_acquire) == kRunning; spins += spins < kPatience)
      relax(spins);
  }

 private:
  enum : int { kIdle, kOffered, kRunning };

  [[noreturn]] void serve(size_t lane) {
    if (!slow_threads_among(static_cast<int>(lane) + 1)) os::prefer_fast_cores();
    while (true) {
      read_ahead();
      await_offer();
      if (int offered = kOffered; !state_.compare_exchange_strong(offered, kRunning)) continue;
      if (next_) std::tie(plan_, stretch_, done_) = std::tuple(*next_, 0, 0);
      task_(task_state_, lane);
      state_.store(kIdle, std::memory_order_release);
    }
  }

  // With loads, since a CPU drops prefetches that come faster than memory answers.
  void read_ahead() {
    for (; plan_ && stretch_ < plan_->size(); ++stretch_, done_ = 0) {
      const Stretch& stretch = (*plan_)[stretch_];
      const std::shared_ptr<const uint8_t> data = stretch.data.lock();
      for (; data && done_ < stretch.bytes; done_ += kCacheLine) {
        if (done_ % kAheadAtOnce == 0 && state_.load(std::memory_order_relaxed) != kIdle) return;
        (void)*static_cast<const volatile uint8_t*>(data.get() + done_);
      }
    }
  }

  void await_offer() {
    const auto start = Clock::now();
    for (int spins = 0; state_.load(std::memory_order_relaxed) != kOffered; spins += spins < kPatience) {
      relax(spins);
      if (spins < kPatience || Clock::now() - start < kAwake) continue;
      is_asleep_ = true;
      os::sleep_while(state_, kIdle);
      is_asleep_ = false;
      return;
    }
  }

  std::atomic<int> state_ = kIdle;
  void (*task_)(void*, size_t) = nullptr;
  void* task_state_ = nullptr;
  const Plan* next_ = nullptr;  // null keeps the plan in hand
  alignas(kCacheLine) std::atomic<bool> is_asleep_ = false;
  alignas(kCacheLine) Plan plan_;
  size_t stretch_ = 0;
  int64_t done_ = 0;
};

// A decoder reads its weights in the same order for every token, so what followed a step before follows it
// again.
class Forecast {
 public:
  // What each lane will read after this step; empty if that is not known.
  const std::vector<Plan>& after(const ParallelStep& step) {
    const void* key = step.reads->key();
    Entry& entry = last_ && last_->next && last_->next->key == key ? *last_->next : find(key);
    if (entry.key != key || entry.items != step.items || std::ssize(entry.by_lane) != step.lanes ||
        entry.owner.expired()) {
      entry.by_lane.clear();
      entry.ahead.clear();
      for (int lane = 0; lane < step.lanes; ++lane)
        entry.by_lane.push_back(std::make_shared<const std::vector<Stretch>>(
            step.reads->first_of(share(step.items, step.lanes, lane))));
      std::tie(entry.key, entry.items, entry.owner) =
          std::tuple(key, step.items, entry.by_lane[0]->at(0).data);
    }
    if (last_ && last_->next != &entry) last_->next = &entry, last_->ahead.clear();
    last_ = &entry;
    if (entry.ahead.empty()) look_ahead(entry);
    return entry.ahead.empty() && entry.next ? entry.next->by_lane : entry.ahead;
  }

 private:
  struct Entry {
    const void* key = nullptr;
    int64_t items = 0;
    std::weak_ptr<const uint8_t> owner;  // a later model may lie at the same address
    std::vector<Plan> by_lane;
    std::vector<Plan> ahead;  // the same for the steps that follow, so that a long pause is used too
    Entry* next = nullptr;
  };

  static void look_ahead(Entry& entry) {
    std::vector<std::vector<Stretch>> lanes(entry.by_lane.size());
    int64_t bytes = 0;
    const Entry* later = entry.next;
    for (int steps = 0; steps < kMostStepsAhead && bytes < kMostAheadBytes; ++steps, later = later->next) {
      if (!later) return;
      for (size_t lane = 0; lane < std::min(lanes.size(), later->by_lane.size()); ++lane) {
        for (const Stretch& stretch : *later->by_lane[lane]) bytes += lanes[lane].emplace_back(stretch).bytes;
      }
    }
    for (auto& own : lanes)
      entry.ahead.push_back(std::make_shared<const std::vector<Stretch>>(std::move(own)));
  }

  Entry& find(const void* key) {
    if (entries_.size() >= kMostRemembered) *this = {};
    return entries_[key];
  }

  std::unordered_map<const void*, Entry> entries_;
  Entry* last_ = nullptr;
};

// Never destroyed, since its threads outlive static destructors.
struct Team {
  void run(const ParallelStep& step) {
    try {
      while (std::ssize(helpers) < step.lanes - 1) helpers.emplace_back(helpers.size() + 1);
    } catch (const std::system_error&) {
      // Fewer threads only take longer.
    }
    const size_t lanes = step.lanes, helped = std::min(helpers.size() + 1, lanes);
    static const Plan nothing;
    const std::vector<Plan>* next = step.reads && step.reads->key() ? &forecast.after(step) : nullptr;
    for (size_t lane = 1; lane < helped; ++lane)
      helpers[lane - 1].offer(step, !next ? nullptr : lane < next->size() ? &(*next)[lane] : &nothing);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (size_t lane = 1; lane < helped; ++lane) helpers[lane - 1].wake();
    step.task(step.state, 0);
    for (size_t lane = 1; lane < lanes; ++lane)
      lane < helped ? helpers[lane - 1].finish(lane) : step.task(step.state, lane);
  }

  std::atomic_flag busy;
  std::atomic<Team*> spare = nullptr;  // for a caller that finds this one busy
  std::deque<Helper> helpers;
  Forecast forecast;
};

std::atomic<Team*> first_team = nullptr;

Team& take_team() {
  // A forked child has none of the threads, and starts anew.
  [[maybe_unused]] static const bool registered =
      (os::call_in_forked_children([] { first_team = nullptr; }), true);
  for (std::atomic<Team*>* place = &first_team;; place = &place->load()->spare) {
    if (Team* none = nullptr; !place->load()) {
      Team* fresh = new Team;
      if (!place->compare_exchange_strong(none, fresh)) delete fresh;
    }
    if (!place->load()->busy.test_and_set(std::memory_order_acquire)) return *place->load();
  }
}

}  // namespace

void run_on_own_threads(const ParallelStep& step) {
  const auto release = [](Team* team) { team->busy.clear(std::memory_order_release); };
  std::unique_ptr<Team, decltype(release)>(&take_team())->run(step);
}

}  // namespace catlass
