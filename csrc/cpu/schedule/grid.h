// Schedules for matrix products: who computes which block, and which stretch of K.
#pragma once

#include <cstdint>
#include <vector>

#include "core/executor.h"
#include "core/range.h"

namespace catlass::cpu {

// Activations that one block may hold; half of the smallest L2 cache in use.
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kMinBlockRows = 48;
constexpr int64_t kMaxBlockRows = 264;
// Int8 multiply-adds that are worth a lane: about two microseconds.
constexpr double kProductWorkForLane = 1 << 19;

// All that a schedule knows of a product: independent blocks, each a sum over steps along K.
class BlockGrid : public Reads {
 public:
  // Writes the block's sum over some steps into `sums`; a ragged block leaves the rest as it is.
  virtual void multiply(int64_t block, Range steps, float* sums, float* scratch) const = 0;
  virtual void add(float* sums, const float* more) const {
    for (int64_t i = 0; i < sum_floats; ++i) sums[i] += more[i];
  }
  // Runs the epilogue on the complete sums.
  virtual void finish(int64_t block, const float* sums) const = 0;
  // Both steps, over all of K.
  virtual void compute(int64_t block, float* sums, float* scratch) const {
    multiply(block, {0, steps}, sums, scratch);
    finish(block, sums);
  }
  // The block's part of `work`.
  virtual double work_of(int64_t) const { return work / static_cast<double>(blocks); }

  int64_t blocks = 0;
  int64_t steps = 0;
  int64_t sum_floats = 0;
  int64_t scratch_floats = 0;
  double work = 0;  // in int8 multiply-adds

 protected:
  ~BlockGrid() = default;
};

// Grids with the same steps as one, so that a large one among small ones still keeps every lane busy.
class JoinedGrid final : public BlockGrid {
 public:
  void append(const BlockGrid& grid);
  void multiply(int64_t block, Range steps, float* sums, float* scratch) const override;
  void finish(int64_t block, const float* sums) const override;
  void compute(int64_t block, float* sums, float* scratch) const override;
  double work_of(int64_t block) const override;

 private:
  struct Member {
    const BlockGrid* grid;
    int64_t first_block;
  };

  const Member& owner(int64_t block) const;

  std::vector<Member> members_;
};

using Schedule = void (*)(const BlockGrid&, const Executor&);

// Each lane takes whole blocks and walks all of K.
void run_whole_blocks(const BlockGrid& grid, const Executor& executor);

// Each lane takes a slice of K, for all blocks; the slices are added before the epilogue.
void run_split_k(const BlockGrid& grid, const Executor& executor);

}  // namespace catlass::cpu
