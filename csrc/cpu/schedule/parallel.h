// Deals items to lanes.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "core/buffer.h"
#include "core/executor.h"

namespace catlass::cpu {

// How many lanes pay for themselves, when each should get at least `grain` of the work.
inline int lanes_for(const Executor& executor, double work, double grain) {
  return static_cast<int>(std::clamp(work / grain, 1.0, static_cast<double>(executor.threads())));
}

// For steps that spend a few cycles on each element.
inline int lanes_for_elements(const Executor& executor, int64_t elements) {
  return lanes_for(executor, static_cast<double>(elements), 8192);
}

// Calls work(lane, item) once for each item in [0, items), with lane < lanes. Each lane walks its own share
// in order, which keeps its reads sequential, and then helps with the others' shares.
template <class Work>
void for_each_item(const Executor& executor, int lanes, int64_t items, Work work) {
  lanes = static_cast<int>(std::min<int64_t>(lanes, items));
  if (lanes <= 1) {
    for (int64_t item = 0; item < items; ++item) work(0, item);
    return;
  }
  // Padded, so that no two counters share a cache line.
  struct Share {
    char before[kCacheLine];
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct Job {
    std::vector<Share> shares;
    Work& work;
  } job = {std::vector<Share>(lanes), work};
  for (int lane = 0; lane < lanes; ++lane) {
    const Range own = share(items, lanes, lane);
    job.shares[lane].next.store(own.begin, std::memory_order_relaxed);
    job.shares[lane].end = own.end;
  }
  const auto task = [](void* state, size_t lane) {
    Job& job = *static_cast<Job*>(state);
    for (size_t turn = 0; turn < job.shares.size(); ++turn) {
      Share& share = job.shares[(lane + turn) % job.shares.size()];
      for (int64_t item; (item = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        job.work(static_cast<int>(lane), item);
      }
    }
  };
  executor.run(lanes, task, &job);
}

}  // namespace catlass::cpu
