// Floats to narrow codes and their scales.
#pragma once

#include "core/tensor.h"
#include "ops/kernel.h"

namespace catlass {

struct QuantizeArgs {
  enum class Mode {
    kToken,   // int8, with an fp32 scale for each row
    kMatrix,  // e4m3, with an fp32 scale for each row, which is then a whole matrix
    kMx,      // `element`, with e8m0 scales in pairs and, if `coarse_scales` is set, a second level
    kTensor,  // fp32 to uint8, with one fp32 scale and one zero point, as ONNX's DynamicQuantizeLinear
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
  uint8_t* zero_point = nullptr;  // for kTensor, whose `codes` may be null if only the rest is wanted

  static QuantizeArgs dynamic(const Tensor& x, void* codes, void* scale, void* zero_point) {
    return {.mode = Mode::kTensor,
            .x = x.data,
            .type = x.dtype,
            .rows = 1,
            .columns = x.shape.count(),
            .codes = codes,
            .scales = scale,
            .zero_point = static_cast<uint8_t*>(zero_point)};
  }

  constexpr int64_t scale_place(int64_t row) const { return row % heads * (rows / heads) + row / heads; }
};

using QuantizeKernel = Kernel<QuantizeArgs>;

}  // namespace catlass
