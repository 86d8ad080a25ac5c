// The left operand of a linear op, in the forms that the tiles read.
#pragma once

#include "core/buffer.h"
#include "core/executor.h"
#include "core/tensor.h"
#include "cpu/tile/tiles.h"

namespace catlass::cpu {

// Rows quantized in groups, and interleaved in bands of the int8 tile's height; the last band may be lower.
class Int8Rows {
 public:
  Int8Rows(const Tensor& x, int group, const Tiles& tiles, const Executor& executor);

  // For a whole band.
  const Int8Group* at(Range band, int64_t first_group) const {
    return groups_.data() + band.begin * groups_in_row_ + first_group * band.size();
  }

 private:
  int64_t groups_in_row_;
  Buffer<Int8Group> groups_;
};

// Rows of fp32, zero-padded to a multiple of `unit`. Copies only if the input is not like that already.
class FloatRows {
 public:
  FloatRows(const Tensor& x, int64_t unit, const Tiles& tiles, const Executor& executor);

  const float* at(int64_t row, int64_t k) const { return data_ + row * stride + k; }

  const int64_t stride;

 private:
  Buffer<float> copy_;
  const float* data_;
};

}  // namespace catlass::cpu
