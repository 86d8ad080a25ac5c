#include "ops/operand.h"

#include "core/scalar.h"

namespace catlass {

double read_element(const void* data, DType type, int64_t index) {
  if (is_float(type)) return read_float(data, type, index);
  if (bits_of(type) >= 32) return static_cast<double>(read_index(data, type, index));
  const uint8_t* bytes = static_cast<const uint8_t*>(data);
  const int code = bits_of(type) == 8 ? bytes[index] : (bytes[index / 2] >> (index % 2 * 4)) & 15;
  switch (type) {
    case DType::kInt8:
      return static_cast<int8_t>(code);
    case DType::kInt4:
      return (code ^ 8) - 8;
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kFloat4E2M1:
      return widen_narrow(code, type);
    default:
      return code;
  }
}

double Operand::at(int64_t line, int64_t depth) const {
  float value =
      static_cast<float>(read_element(data, type, k_first ? place(depth, line) : place(line, depth)));
  if (factors) {
    float rounded;
    write_float(&rounded, rounding, 0, (value + offsets[line]) * factors[line]);
    value = read_float(&rounded, rounding, 0);
  }
  if (hf32 != Hf32::kOff) value = round_hf32(value, hf32);
  return static_cast<double>(negated ? -value : value) *
         (fine_scales ? block_scale(line, depth / kMxBlock) : 1);
}

Operand Operand::only_lines(Range kept) const {
  Operand part = *this;
  part.lines = kept.size();
  (k_first ? part.first_column : part.first_row) += kept.begin;
  if (factors) {
    part.offsets += kept.begin;
    part.factors += kept.begin;
  }
  if (fine_scales) part.fine_scales += kept.begin * fine_line_stride;
  if (coarse_scales) part.coarse_scales += kept.begin * ceil_div(k, kMxCoarseBlock);
  return part;
}

Operand Operand::only_depth(Range kept) const {
  Operand part = *this;
  part.k = kept.size();
  (k_first ? part.first_row : part.first_column) += kept.begin;
  return part;
}

}  // namespace catlass
