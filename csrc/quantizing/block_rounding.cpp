// In the compiler's generic vectors, so that every CPU rounds alike.
#include "quantizing/block_rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace catlass::quantizing {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr int kWidth = sizeof(Floats) / sizeof(float);
// Each column waits for the one before, so only many rows at once keep the CPU busy.
constexpr int kRegisters = 8;
constexpr int kLanes = kRegisters * kWidth;
using Lanes = Floats[kRegisters];

Floats splat(float value) { return value - Floats{}; }
Floats larger(Floats a, Floats b) { return a > b ? a : b; }
Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

class Grid {
 public:
  explicit Grid(std::span<const float> levels) : lowest_(levels.front()), highest_(levels.back()) {
    const auto middle = std::ranges::lower_bound(levels, 0.0f);
    const float least_step = *middle - *(middle - 1);
    const float top_step = highest_ - *(levels.end() - 2);
    offset_ = *middle;
    least_shift_ = least_step * kShift;
    shift_per_power_ = top_step > least_step ? top_step / std::ldexp(1.0f, std::ilogb(highest_)) * kShift : 0;
  }

  Floats snap(Floats x) const {
    x = smaller(larger(x, splat(lowest_)), splat(highest_));
    const Floats power = (Floats)((Ints)x & kExponentBits);
    const Floats shift = larger(power * shift_per_power_, splat(least_shift_));
    return x - offset_ + shift - shift + offset_;
  }

 private:
  // Adding this many steps to a float leaves no bit for less than a step.
  static constexpr float kShift = 0x1.8p23f;
  static constexpr int32_t kExponentBits = 0x7f800000;

  float lowest_, highest_, offset_, least_shift_, shift_per_power_;
};

struct Trial {
  Lanes scales, loss;
  Lanes levels[kBlockColumns], errors[kBlockColumns];
};

void load(Lanes& to, const float* from, int64_t count) {
  if (count == kLanes) return void(std::memcpy(to, from, sizeof to));
  std::memset(to, 0, sizeof to);
  std::memcpy(to, from, count * sizeof(float));
}

void round_with_scales(const BlockRounding& block, const Grid grid, const Lanes* original,
                       const Lanes* updated, Trial& trial) {
  Lanes inverse;
  for (int r = 0; r < kRegisters; ++r) {
    inverse[r] = trial.scales[r] != 0 ? 1 / trial.scales[r] : Floats{};
    trial.loss[r] = Floats{};
  }
  for (int column = kBlockColumns - 1; column >= 0; --column) {
    Lanes target;
#pragma GCC unroll 8
    for (int r = 0; r < kRegisters; ++r) target[r] = updated[column][r];
    for (int earlier = kBlockColumns - 1; earlier > column; --earlier) {
      const float share = block.shares[earlier * kBlockColumns + column];
#pragma GCC unroll 8
      for (int r = 0; r < kRegisters; ++r) target[r] += share * trial.errors[earlier][r];
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRegisters; ++r) {
      trial.levels[column][r] = grid.snap(target[r] * inverse[r]);
      const Floats rounded = trial.levels[column][r] * trial.scales[r];
      const Floats missed = target[r] - rounded;
      trial.errors[column][r] = original[column][r] - rounded;
      trial.loss[r] += block.costs[column] * missed * missed;
    }
  }
}

void keep_better(const Trial& trial, Trial& best) {
  for (int r = 0; r < kRegisters; ++r) {
    const Ints is_better = trial.loss[r] < best.loss[r];
    const auto keep = [&](Floats found, Floats& kept) { kept = is_better ? found : kept; };
    keep(trial.loss[r], best.loss[r]);
    keep(trial.scales[r], best.scales[r]);
    for (int column = 0; column < kBlockColumns; ++column) {
      keep(trial.levels[column][r], best.levels[column][r]);
      keep(trial.errors[column][r], best.errors[column][r]);
    }
  }
}

}  // namespace

void round_block(const BlockRounding& block) {
  const Grid grid(block.levels);
  for (int64_t first = 0; first < block.rows; first += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, block.rows - first);
    Lanes original[kBlockColumns], updated[kBlockColumns];
    for (int column = 0; column < kBlockColumns; ++column) {
      load(original[column], block.original + column * block.rows + first, count);
      load(updated[column], block.updated + column * block.rows + first, count);
    }
    Trial best, other;
    for (int64_t candidate = 0; candidate < block.candidates; ++candidate) {
      Trial& trial = candidate ? other : best;
      load(trial.scales, block.scales + candidate * block.rows + first, count);
      round_with_scales(block, grid, original, updated, trial);
      if (candidate) keep_better(trial, best);
    }
    const size_t bytes = count * sizeof(float);
    std::memcpy(block.chosen_scales + first, best.scales, bytes);
    for (int column = 0; column < kBlockColumns; ++column) {
      std::memcpy(block.chosen_levels + column * block.rows + first, best.levels[column], bytes);
      std::memcpy(block.errors + column * block.rows + first, best.errors[column], bytes);
    }
  }
}

}  // namespace catlass::quantizing
