// Deals items to lanes.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

#include "core/buffer.h"
#include "core/executor.h"
#include "platform/machine.h"

namespace catlass::cpu {

// How many lanes pay for themselves, when each should get at least `grain` of the work.
inline int lanes_for(const Executor& executor, double work, double grain) {
  return static_cast<int>(std::clamp(work / grain, 1.0, static_cast<double>(executor.threads())));
}

// For steps that spend a few cycles on each element.
inline int lanes_for_elements(const Executor& executor, int64_t elements) {
  return lanes_for(executor, static_cast<double>(elements), 8192);
}

// How many equal items a step should have, or a multiple. With one each, all would wait for a slow core's.
inline int64_t items_for(const Executor& executor) {
  const Rehearsal* rehearsal = executor.rehearsal();
  const bool has_slow = (rehearsal ? rehearsal->slow_lanes : slow_threads_among(executor.threads())) > 0;
  return executor.threads() * (has_slow ? 8 : 1);
}

// The items that are left to each lane.
class Shares {
 public:
  static constexpr int64_t kMostItems = INT32_MAX;

  Shares(int lanes, int64_t items) : shares_(lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      const Range own = share(items, lanes, lane);
      shares_[lane].left.store({static_cast<int32_t>(own.begin), static_cast<int32_t>(own.end)},
                               std::memory_order_relaxed);
    }
  }

  // The lane's next item, or -1. A lane walks its share in order, which keeps its reads sequential. When that
  // is empty, it takes the later half of another's.
  int64_t next(size_t lane) {
    std::atomic<Left>& own = shares_[lane].left;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      std::atomic<Left>& from = shares_[(lane + turn) % shares_.size()].left;
      for (Left left = from.load(std::memory_order_relaxed); left.begin < left.end;) {
        const int32_t item = turn == 0 ? left.begin : left.begin + (left.end - left.begin) / 2;
        const Left kept = turn == 0 ? Left{item + 1, left.end} : Left{left.begin, item};
        if (!from.compare_exchange_weak(left, kept, std::memory_order_relaxed)) continue;
        if (turn > 0) own.store({item + 1, left.end}, std::memory_order_relaxed);
        return item;
      }
    }
    return -1;
  }

 private:
  struct alignas(8) Left {
    int32_t begin, end;
  };
  // Padded, so that no two share a cache line.
  struct Share {
    char before[kCacheLine];
    std::atomic<Left> left;
  };

  std::vector<Share> shares_;
};

// Deals the items as the lanes would take them if each item took as long as weigh(item) says.
template <class Work, class Weigh>
Rehearsal rehearse(int lanes, int slow_lanes, int64_t items, Work& work, Weigh& weigh) {
  Shares shares(lanes, items);
  std::vector<double> busy(lanes);
  double total = 0;
  for (int64_t done = 0; done < items; ++done) {
    const int lane = static_cast<int>(std::ranges::min_element(busy) - busy.begin());
    const int64_t item = shares.next(lane);
    work(lane, item);
    busy[lane] += weigh(item) * (lane < lanes - slow_lanes ? 1 : 2);
    total += weigh(item);
  }
  const double speed = lanes - std::min(slow_lanes, lanes) / 2.0;
  return {slow_lanes, lanes, total > 0 ? total / speed / std::ranges::max(busy) : 1};
}

struct EqualItems {
  double operator()(int64_t) const { return 1; }
};

// Calls work(lane, item) once for each item in [0, items), with lane < lanes. What it throws reaches the
// caller. weigh(item) is the item's share of the work, in any unit; only a rehearsal asks for it.
template <class Work, class Weigh = EqualItems>
void for_each_item(const Executor& executor, int lanes, int64_t items, Work work,
                   const Reads* reads = nullptr, Weigh weigh = {}) {
  lanes = static_cast<int>(std::min<int64_t>(lanes, items));
  if (lanes <= 1 || items > Shares::kMostItems) {
    for (int64_t item = 0; item < items; ++item) work(0, item);
    return;
  }
  if (Rehearsal* report = executor.rehearsal())
    return void(*report = rehearse(lanes, report->slow_lanes, items, work, weigh));
  struct Job {
    Shares shares;
    Work& work;
    std::atomic_flag failed = {};
    std::exception_ptr error = nullptr;
  } job = {Shares(lanes, items), work};
  const auto task = [](void* state, size_t lane) {
    Job& job = *static_cast<Job*>(state);
    try {
      for (int64_t item; (item = job.shares.next(lane)) >= 0;) job.work(static_cast<int>(lane), item);
    } catch (...) {
      if (!job.failed.test_and_set()) job.error = std::current_exception();
    }
  };
  executor.run({lanes, task, &job, items, reads});
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace catlass::cpu
