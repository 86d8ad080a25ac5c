// Finds the largest element in each row of a product, and reads far fewer bytes than the weight has.
//
// A screen is a copy of a rotated weight at 3 bits. A product with it is off by a normal error of known size.
// Only the panels that could still hold the largest element are then multiplied exactly.
#pragma once

#include <atomic>
#include <mutex>

#include "cpu/block/panels.h"

namespace catlass::cpu {

class Screen {
 public:
  static bool suits(const LinearArgs& args, const Tiles& tiles);

  // After a product in which it cost more than it saved, the screen sits out a few. Each call counts one.
  bool rests() const;

  // Elements that cannot be the largest of their row get their screened values, which are smaller than it.
  void multiply(const LinearArgs& args, const Tiles& tiles, const Executor& executor) const;

 private:
  void build(const Panels& weight, const Tiles& tiles, const Executor& executor) const;
  // `bests` has an exact element of each row.
  std::vector<int64_t> contenders(const LinearArgs& args, const float* bests, const Tiles& tiles) const;

  mutable std::once_flag built_;
  mutable std::atomic<int> rests_left_ = 0;
  mutable WeightPtr panels_;
  mutable std::vector<float> errors_;  // each column's standard error, for activations of length 1
};

}  // namespace catlass::cpu
