// One side of a general product, as a model stores it.
#pragma once

#include "core/narrow.h"
#include "ops/weight.h"

namespace catlass {

struct StoredMatrix {
  // The matrix is [lines, k], or [k, lines] if `k_first`. Offsets count elements, even those of 4 bits.
  const void* data = nullptr;
  DType type = DType::kNone;
  bool k_first = false;
  int64_t start = 0;
  int64_t row_stride = 0;
  const int64_t* row_starts = nullptr;  // in place of the stride, for the overlapping rows of a convolution
  int64_t run = 0;                      // NZ: a row comes in runs of this many elements, run_stride apart
  int64_t run_stride = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;

  constexpr int64_t place(int64_t row, int64_t column) const {
    row += first_row;
    column += first_column;
    return start + (row_starts ? row_starts[row] : row * row_stride) +
           (run ? column / run * run_stride + column % run : column);
  }
};

// `lines` vectors of length k: the rows of A, or the columns of B. A line's elements are
//   round((stored + offset) * factor) * fine scale * coarse scale, where each step is optional.
struct Operand : StoredMatrix {
  int64_t lines = 0;
  int64_t k = 0;

  const float* offsets = nullptr;  // one for each line, along with the factors
  const float* factors = nullptr;
  DType rounding = DType::kFloat32;
  Hf32 hf32 = Hf32::kOff;
  bool negated = false;
  bool is_sparse = false;  // of each four k, at most two are not zero
  bool has_slack = false;  // a vector of 16 may be read past the end of a stored row

  const uint8_t* fine_scales = nullptr;  // e8m0, in pairs along k
  int64_t fine_line_stride = 0;
  int64_t fine_pair_stride = 0;
  const float* coarse_scales = nullptr;  // [lines, runs of 512]

  WeightPtr packed = {};  // if set, the pointers above may no longer be valid

  bool is_integer() const {
    return (type == DType::kInt8 || type == DType::kUint8 || type == DType::kInt4) && !factors;
  }
  // What must be added to an integer to make it an unsigned code.
  uint8_t code_offset() const { return type == DType::kInt8 ? 128 : type == DType::kInt4 ? 8 : 0; }

  uint8_t fine_scale(int64_t line, int64_t block) const {
    return fine_scales[line * fine_line_stride + block / 2 * fine_pair_stride + block % 2];
  }
  // The fine scale of a block of 32 k, times its coarse scale.
  float block_scale(int64_t line, int64_t block) const {
    const float fine = widen_e8m0(fine_scale(line, block));
    if (!coarse_scales) return fine;
    return fine * coarse_scales[line * ceil_div(k, kMxCoarseBlock) + block * kMxBlock / kMxCoarseBlock];
  }

  double at(int64_t line, int64_t depth) const;
  Operand only_lines(Range kept) const;
  // Not for operands with MX scales.
  Operand only_depth(Range kept) const;
};

// Any element type but float64.
double read_element(const void* data, DType type, int64_t index);

}  // namespace catlass
