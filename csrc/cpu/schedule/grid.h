// Schedules for matrix products: who computes which block, and which stretch of K.
#pragma once

#include <cstdint>

#include "core/executor.h"
#include "core/range.h"

namespace catlass::cpu {

// All that a schedule knows of a product: independent blocks, each a sum over steps along K.
class BlockGrid {
 public:
  // Overwrites `sums` with the block's sum over some steps.
  virtual void multiply(int64_t block, Range steps, float* sums, float* scratch) const = 0;
  // Runs the epilogue on the complete sums.
  virtual void finish(int64_t block, const float* sums) const = 0;

  int64_t blocks = 0;
  int64_t steps = 0;
  int64_t sum_floats = 0;
  int64_t scratch_floats = 0;
  double work = 0;  // in int8 multiply-adds

 protected:
  ~BlockGrid() = default;
};

// Each lane takes whole blocks and walks all of K.
void run_whole_blocks(const BlockGrid& grid, const Executor& executor);

}  // namespace catlass::cpu
