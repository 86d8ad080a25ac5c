// Exact products of 8-bit matrices with zero points.
#pragma once

#include "core/executor.h"
#include "ops/weight.h"

namespace catlass {

// S = (A - a_zero) * (B - b_zero), modulo 2^32.  Y = S in int32, or a_scale * b_scale * S + bias in fp32.
// A has one scale, and one zero point or one for each row. B has one of each, or one for each column.
struct IntegerArgs {
  Tensor a;                         // [..., K]
  const PackedWeight* b = nullptr;  // from view_integer_weight
  DType b_type = DType::kNone;
  Tensor a_zero, b_zero;
  Tensor a_scale, b_scale, bias;  // without b_scale, Y is int32
  void* y = nullptr;

  // Checks the inputs against each other and returns the shape of Y.
  Shape check() const;
  Cost cost() const { return {2 * a.shape.count() * b->n, b->bytes()}; }
};

// Element `index` of a zero point or a scale, which may be missing or hold one element for all.
int zero_point_at(const Tensor& zero_point, int64_t index);
float scale_at(const Tensor& scale, int64_t index, float missing = 1);

// Views int8 or uint8 [K, N] as one block of codes with scale 1.
WeightView view_integer_weight(const Tensor& matrix);

class IntegerKernel : public WeightPacker {
 public:
  virtual void run(const IntegerArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
