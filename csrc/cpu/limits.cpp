#include "cpu/limits.h"

#include <chrono>
#include <cstring>
#include <future>
#include <numeric>
#include <vector>

#include "platform/weight_memory.h"

namespace catlass::cpu {
namespace {

constexpr int kRepeats = 5;
constexpr int kPasses = 3;
constexpr int64_t kRounds = 8'000'000;
constexpr int64_t kReadBytes = int64_t{512} << 20;

// The best rate, in billions a second, at which `threads` calls of work(thread) do what they return.
template <class Work>
double best_rate(int threads, Work work) {
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    std::vector<int64_t> done(threads);
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::future<void>> others;  // each waits when it is destroyed
      for (int thread = 1; thread < threads; ++thread)
        others.push_back(std::async(std::launch::async, [&, thread] { done[thread] = work(thread); }));
      done[0] = work(0);
    }
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / taken.count());
  }
  return best;
}

}  // namespace

Limits measure_limits(const Tiles& tiles, int threads) {
  const std::shared_ptr<uint8_t> memory = allocate_weight(kReadBytes, Lifetime::kConstant);
  std::memset(memory.get(), 0, kReadBytes);
  const int64_t floats = kReadBytes / 4 / threads / 4096 * 4096;
  Limits limits = {};
  for (const int streams : {1, 2, 4}) {
    const double rate = best_rate(threads, [&](int thread) {
      float sink = 0;
      tiles.probe_read(reinterpret_cast<const float*>(memory.get()) + thread * floats, floats, streams,
                       &sink);
      return floats * 4;
    });
    limits.read_gb_per_s = std::max(limits.read_gb_per_s, rate);
  }
  // On some CPUs the one-row tile, with its slower and steadier pace, reads faster than a bare loop.
  constexpr int kGroups = 64;
  const PanelFormat format = {.index = 0,
                              .bits = 4,
                              .header_type = DType::kFloat16,
                              .shifted = false,
                              .header_bytes = 32,
                              .group = 32,
                              .groups_in_block = 1,
                              .panel_bytes = kGroups * 288};
  const std::vector<Int8Group> row(kGroups);
  const int panels = static_cast<int>(floats * 4 / format.panel_bytes);
  const double tile_rate = best_rate(threads, [&](int thread) {
    float sums[kLanes];
    for (int pass = 0; pass < kPasses; ++pass) {
      for (int panel = 0; panel < panels; ++panel) {
        const uint8_t* data = memory.get() + thread * floats * 4 + panel * format.panel_bytes;
        tiles.int8_product({row.data(), 1, {data, format, 1, 0, kGroups}, sums, kLanes, /*prefetches=*/true});
      }
    }
    return kPasses * panels * format.panel_bytes;
  });
  limits.read_gb_per_s = std::max(limits.read_gb_per_s, tile_rate);
  const auto compute_rate = [&](auto probe) {
    return best_rate(threads, [&](int) {
      float sink = 0;
      return probe(kRounds, &sink);
    });
  };
  limits.int8_gop_per_s = compute_rate(tiles.probe_int8);
  limits.fp32_gflop_per_s = compute_rate(tiles.probe_fp32);
  return limits;
}

}  // namespace catlass::cpu
