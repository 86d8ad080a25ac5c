// A weight of 8-bit codes with zero points, as integer matmuls and convolutions have it.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

inline const std::vector<DType> kBytes = {DType::kInt8, DType::kUint8};

// B, which is stored as [K, N], and the sum of each of its columns.
struct IntegerWeight : PackedWeight {
  explicit IntegerWeight(const Operand& b);
  int64_t bytes() const override { return b.packed ? b.packed->bytes() + 4 * n : 0; }

  Operand b;
  std::vector<uint32_t> column_sums;
};

// Product::b_zero and Product::b_sums.
struct ColumnTables {
  ColumnTables(const IntegerWeight& b, const Tensor& b_zero);

  std::vector<int32_t> zeros;
  std::vector<int32_t> sums;
};

// Fails unless the tensor is left out, has one element, or has one for each of `count` units.
void check_count(const char* name, const Tensor& tensor, int64_t count, const char* unit);
// `count` zero points, from a tensor that holds so many or one for all. They are 0 if it is left out.
std::vector<int32_t> zero_points(const Tensor& tensor, int64_t count);

}  // namespace catlass
