#include "cpu/schedule/grid.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Partial sums that split-K may hold at once.
constexpr int64_t kMaxPartialFloats = 1 << 20;

// Zeroed, because a ragged block does not write all that is added.
LaneBuffer<float> partial_sums(int64_t count, const BlockGrid& grid) {
  LaneBuffer<float> partials(static_cast<int>(count), grid.sum_floats);
  for (int i = 0; i < count; ++i) std::fill_n(partials[i], grid.sum_floats, 0.0f);
  return partials;
}

}  // namespace

void JoinedGrid::append(const BlockGrid& grid) {
  members_.push_back({&grid, blocks});
  blocks += grid.blocks;
  steps = grid.steps;
  sum_floats = std::max(sum_floats, grid.sum_floats);
  scratch_floats = std::max(scratch_floats, grid.scratch_floats);
  work += grid.work;
}

const JoinedGrid::Member& JoinedGrid::owner(int64_t block) const {
  return *(std::ranges::upper_bound(members_, block, {}, &Member::first_block) - 1);
}

void JoinedGrid::multiply(int64_t block, Range step_range, float* sums, float* scratch) const {
  const Member& member = owner(block);
  member.grid->multiply(block - member.first_block, step_range, sums, scratch);
}

void JoinedGrid::finish(int64_t block, const float* sums) const {
  const Member& member = owner(block);
  member.grid->finish(block - member.first_block, sums);
}

void JoinedGrid::compute(int64_t block, float* sums, float* scratch) const {
  const Member& member = owner(block);
  member.grid->compute(block - member.first_block, sums, scratch);
}

double JoinedGrid::work_of(int64_t block) const {
  const Member& member = owner(block);
  return member.grid->work_of(block - member.first_block);
}

void run_whole_blocks(const BlockGrid& grid, const Executor& executor) {
  const int lanes = lanes_for(executor, grid.work, kProductWorkForLane);
  const LaneBuffer<float> memory(lanes, grid.sum_floats + grid.scratch_floats);
  for_each_item(
      executor, lanes, grid.blocks,
      [&](int lane, int64_t block) { grid.compute(block, memory[lane], memory[lane] + grid.sum_floats); },
      &grid, [&](int64_t block) { return grid.work_of(block); });
}

void run_split_k(const BlockGrid& grid, const Executor& executor) {
  const int slices = static_cast<int>(std::min<int64_t>(std::max(2, executor.threads()), grid.steps));
  if (slices < 2) return run_whole_blocks(grid, executor);
  const int64_t wave = std::clamp<int64_t>(kMaxPartialFloats / (slices * grid.sum_floats), 1, grid.blocks);
  const LaneBuffer<float> partials = partial_sums(slices * wave, grid), scratch(slices, grid.scratch_floats);
  for (int64_t first = 0; first < grid.blocks; first += wave) {
    const int count = static_cast<int>(std::min(wave, grid.blocks - first));
    for_each_item(executor, slices, slices * count, [&](int lane, int64_t item) {
      grid.multiply(first + item % count, share(grid.steps, slices, item / count),
                    partials[static_cast<int>(item)], scratch[lane]);
    });
    for_each_item(executor, slices, count, [&](int, int64_t item) {
      const int index = static_cast<int>(item);
      for (int slice = 1; slice < slices; ++slice) grid.add(partials[index], partials[slice * count + index]);
      grid.finish(first + item, partials[index]);
    });
  }
}

}  // namespace catlass::cpu
