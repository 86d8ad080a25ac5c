// A linear op as a grid of blocks: some rows by one strip of columns.
#pragma once

#include <optional>

#include "cpu/block/activations.h"
#include "cpu/block/rotated_rows.h"
#include "cpu/schedule/grid.h"
#include "ops/linear.h"

namespace catlass::cpu {

class LinearBlocks final : public BlockGrid {
 public:
  // kStream takes all rows at once and reads each weight once, straight into registers.
  // kCache takes as many rows as stay in the L2 cache, and decodes weights for fp32 once for all of them.
  enum class Mode { kStream, kCache };

  // Prepares the activations. The output must not be empty.
  // `splits` says that the schedule may ask for parts of K.
  LinearBlocks(const LinearArgs& args, Mode mode, bool splits, const Tiles& tiles, const Executor& executor);

  void multiply(int64_t block, Range steps, float* sums, float* scratch) const override;
  void finish(int64_t block, const float* sums) const override;
  double work_of(int64_t block) const override;
  const void* key() const override { return mode_ == Mode::kStream ? part(0).panel(0) : nullptr; }
  std::vector<Stretch> first_of(Range own) const override;

 private:
  struct Place {
    Range rows;
    size_t part;
    Range columns;         // within the part
    int64_t first_column;  // of the output
  };

  int64_t count_strips(int64_t width) const;
  void cut(int64_t items, int64_t int8_row_bytes, bool needs_floats);
  Place locate(int64_t block) const;
  BlockOutput output_of(const Place& place) const;
  void store(const Place& place, Range y_rows, const float* sums) const;
  const Panels& part(size_t index) const { return static_cast<const Panels&>(*args_.parts[index]); }
  void multiply_int8(const Panels& weight, Range rows, Range panels, Range depth, float* sums) const;
  void multiply_tokens(const Panels& weight, Range rows, Range panels, Range depth, float* sums,
                       float* scratch) const;
  void multiply_decoding(const Panels& weight, Range rows, Range panels, Range depth, float* sums) const;
  void multiply_dense(const Panels& weight, Range rows, Range panels, Range depth, float* sums,
                      float* scratch) const;

  const LinearArgs& args_;
  const Mode mode_;
  const Tiles& tiles_;
  std::optional<Int8Rows> int8_rows_;
  std::optional<BandRows> band_rows_;
  std::optional<TokenRows> token_rows_;
  std::optional<FloatRows> float_rows_;
  std::optional<RotatedRows> rotated_rows_;
  int64_t rows_;
  int64_t block_rows_;
  int64_t strip_width_;
  int64_t strips_ = 0;
  int64_t output_width_ = 0;
};

}  // namespace catlass::cpu
