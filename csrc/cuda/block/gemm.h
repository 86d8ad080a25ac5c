// Any number of dense products in one launch: Y = (A * B^T) * b_scale * a_scale + bias.
#pragma once

#include "cuda/runtime/queue.h"

namespace catlass::cuda {

// Its address and its pitch are multiples of 16.
struct Lines {
  const void* data;
  int64_t count;
  int64_t pitch;
};

struct Gemm {
  Lines a, b;
  int64_t depth_bytes;
  const float* a_scale;  // each of these three may be null
  const float* b_scale;
  const float* bias;
  void* y;
  int64_t ldy;
};

// The operands are fp16, bf16, int8 or e4m3. An int32 Y gets the sums of int8 as they are.
void run_gemms(const Turn& turn, std::span<const Gemm> gemms, DType type, DType y_type);

}  // namespace catlass::cuda
