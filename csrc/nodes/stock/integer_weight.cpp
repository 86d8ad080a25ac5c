#include "nodes/stock/integer_weight.h"

namespace catlass {

IntegerWeight::IntegerWeight(const Operand& b) : PackedWeight(b.lines, b.k), b(b), column_sums(n) {
  const uint8_t* row = static_cast<const uint8_t*>(b.data);
  const uint8_t offset = b.code_offset();
  for (int64_t i = 0; i < k; ++i, row += n) {
    for (int64_t j = 0; j < n; ++j) column_sums[j] += (row[j] ^ offset) - offset;
  }
}

ColumnTables::ColumnTables(const IntegerWeight& b, const Tensor& b_zero)
    : zeros(zero_points(b_zero, b.n)), sums(b.n) {
  for (int64_t j = 0; j < b.n; ++j) sums[j] = static_cast<int32_t>(b.column_sums[j] - b.k * zeros[j]);
}

void check_count(const char* name, const Tensor& tensor, int64_t count, const char* unit) {
  if (tensor && tensor.shape.count() != 1 && tensor.shape.count() != count)
    fail(name, " has shape ", tensor.shape, ", but needs one element, or one for each of ", count, " ", unit);
}

std::vector<int32_t> zero_points(const Tensor& tensor, int64_t count) {
  std::vector<int32_t> values(count);
  const int64_t stride = tensor.shape.count() > 1 ? 1 : 0;
  const uint8_t* bytes = static_cast<const uint8_t*>(tensor.data);
  for (int64_t i = 0; tensor && i < count; ++i)
    values[i] = tensor.dtype == DType::kInt8 ? static_cast<int8_t>(bytes[i * stride]) : bytes[i * stride];
  return values;
}

}  // namespace catlass
