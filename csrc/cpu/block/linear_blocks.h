// A linear op as a grid of blocks: some rows by one strip of columns.
#pragma once

#include "cpu/block/activations.h"

namespace catlass::cpu {

class LinearBlocks final : public BlockGrid {
 public:
  // Prepares the activations. The output must not be empty.
  explicit LinearBlocks(const LinearRun& run);

  void multiply(int64_t index, Range steps, float* sums, float* scratch) const override;
  void finish(int64_t index, const float* sums) const override;
  void compute(int64_t index, float* sums, float* scratch) const override;
  double work_of(int64_t index) const override;
  const void* key() const override { return run_.streams ? run_.weight(0).panel(0) : nullptr; }
  std::vector<Stretch> first_of(Range indices) const override;

 private:
  struct Block {
    Range rows;
    size_t part;           // when gated, the block also covers the next part
    Range columns;         // within the part
    int64_t first_column;  // of the output

    Range panels() const { return {columns.begin / kLanes, ceil_div(columns.end, kLanes)}; }
  };

  // Where row 0 of a block's columns lies in its output, and the elements from row to row.
  struct Target {
    void* y;
    int64_t stride;
  };

  size_t parts_in_block() const { return args_.gated ? 2 : 1; }
  void cut(int64_t band, int64_t most_rows, int64_t narrowest_strip);
  Block locate(int64_t index) const;
  void multiply_rows(const Block& block, Range rows, Range depth, float* sums, float* scratch) const;
  void finish_rows(const Block& block, Range rows, const float* sums) const;
  Target target_of(const Block& block) const;
  BlockOutput output_of(const Block& block) const;
  void store(const Block& block, Range y_rows, const float* sums) const;

  const LinearRun run_;
  const LinearArgs& args_;
  ActivationsByPart activations_;
  int64_t rows_;
  int64_t block_rows_;
  int64_t rows_at_once_;  // that are multiplied and then stored
  int64_t strip_width_ = kStrip;
  int64_t up_scratch_ = 0;  // where the second part of a gated block has its scratch
  int64_t strips_ = 0;
  int64_t output_width_ = 0;
};

}  // namespace catlass::cpu
