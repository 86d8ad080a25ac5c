#include "cpu/schedule/grid.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// About two microseconds.
constexpr double kWorkForLane = 1 << 19;

}  // namespace

void run_whole_blocks(const BlockGrid& grid, const Executor& executor) {
  const int lanes = lanes_for(executor, grid.work, kWorkForLane);
  const LaneBuffer<float> memory(lanes, grid.sum_floats + grid.scratch_floats);
  for_each_item(executor, lanes, grid.blocks, [&](int lane, int64_t block) {
    grid.multiply(block, {0, grid.steps}, memory[lane], memory[lane] + grid.sum_floats);
    grid.finish(block, memory[lane]);
  });
}

}  // namespace catlass::cpu
