// Floats to narrow codes and their scales.
#pragma once

#include "ops/kernel.h"

namespace catlass {

struct QuantizeArgs {
  enum class Mode {
    kToken,   // int8, with an fp32 scale for each row
    kMatrix,  // e4m3, with an fp32 scale for each row, which is then a whole matrix
    kMx,      // `element`, with e8m0 scales in pairs and, if `coarse_scales` is set, a second level
  };

  Mode mode;
  const void* x;
  DType type;
  int64_t rows;
  int64_t columns;
  void* codes;
  void* scales;
  const float* smooth = nullptr;  // for kToken
  DType element = DType::kNone;
  float* coarse_scales = nullptr;
  int64_t heads = 1;  // for kToken: the rows are [tokens, heads], and their scales [heads, tokens]

  constexpr int64_t scale_place(int64_t row) const { return row % heads * (rows / heads) + row / heads; }
};

using QuantizeKernel = Kernel<QuantizeArgs>;

}  // namespace catlass
