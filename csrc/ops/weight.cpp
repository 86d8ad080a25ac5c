#include "ops/weight.h"

#include <bit>
#include <vector>

#include "core/narrow.h"
#include "core/scalar.h"
#include "formats/all.h"
#include "formats/gguf_panels.h"

namespace catlass {
namespace {

void check_sides(int64_t n, int64_t k) {
  if (n < 0 || k < 0 || n > kMaxMatrixSide || k > kMaxMatrixSide) {
    fail("the weight has N=", n, " and K=", k, ", but each must be between 0 and ", kMaxMatrixSide);
  }
}

void check_count(const char* name, const Tensor& tensor, const BlockedLayout& layout, int64_t each_row,
                 const char* unit) {
  if (tensor.shape.count() == layout.n * each_row) return;
  fail(name, " has ", tensor.shape.count(), " elements, but N=", layout.n, ", K=", layout.k,
       ", bits=", layout.bits, " and block_size=", layout.block_size, " need ", layout.n * each_row, " (",
       layout.n, " rows x ", each_row, " ", unit, ")");
}

}  // namespace

std::span<const WeightFormat> weight_formats() { return AllFormats::kFormats; }

const WeightFormat& find_format(DType code_type, int64_t bits, DType scale_type, bool is_rotated) {
  std::vector<std::string> known;
  for (const WeightFormat& format : weight_formats()) {
    if (format.code_type == code_type && format.bits == bits && format.is_rotated == is_rotated &&
        format.has_e8m0_scales == (scale_type == DType::kUint8))
      return format;
    if (format.is_rotated != is_rotated) continue;
    known.push_back(concat(format.name, " (", format.bits, " bits in ", format.code_type, ", scales of ",
                           format.has_e8m0_scales ? "uint8" : "floats", ")"));
  }
  fail("no weight format has codes of ", bits, " bits in ", code_type, " and scales of ", scale_type,
       "; the formats are ", join(known));
}

float Table::value(int64_t row, int64_t column) const {
  if (float_type != DType::kNone)
    return read_float(data, float_type, row * row_stride + column * column_stride);
  return static_cast<float>(code(row, column));
}

Table Table::from_row(int64_t row) const {
  Table rest = *this;
  const int64_t element_bits = float_type == DType::kNone ? bits : bits_of(float_type);
  const int64_t bit = row * row_stride * element_bits + first_bit;
  if (data) rest.data = static_cast<const char*>(data) + bit / 8;
  rest.first_bit = static_cast<int>(bit % 8);
  return rest;
}

WeightView WeightView::only_rows(Range rows, int64_t step) const {
  WeightView part = *this;
  part.n = ceil_div(rows.size(), step);
  for (Table* table : {&part.values, &part.scales, &part.zero_points}) {
    *table = table->from_row(rows.begin);
    table->row_stride *= step;
  }
  return part;
}

float WeightView::zero_point(int64_t row, int64_t block) const {
  if (!integers()) return 0;
  return zero_points.data ? zero_points.value(row, block) : static_cast<float>(1 << (values.bits - 1));
}

float WeightView::scale(int64_t row, int64_t block) const {
  return format->has_e8m0_scales ? widen_e8m0(static_cast<uint8_t>(scales.code(row, block)))
                                 : scales.value(row, block);
}

double WeightView::at(int64_t row, int64_t column) const {
  if (!format) return values.value(row, column);
  if (gguf()) return gguf()->value(static_cast<const uint8_t*>(values.from_row(row).data), column);
  if (rotated()) {
    const auto* stored = static_cast<const uint8_t*>(values.from_row(row).data);
    return RotatedCodes{format->bits}.level(stored, column) * static_cast<double>(scale(row, 0));
  }
  const int64_t block = column / block_size;
  const double level =
      integers() ? values.code(row, column) : static_cast<double>(format->level(values.code(row, column)));
  return (level - zero_point(row, block)) * scale(row, block);
}

WeightView view_blocked_weight(const BlockedLayout& layout, const Tensor& codes, const Tensor& scales,
                               const Tensor& zero_points) {
  check_sides(layout.n, layout.k);
  if (layout.block_size < 16 || layout.block_size > kMaxMatrixSide ||
      !std::has_single_bit(static_cast<uint64_t>(layout.block_size))) {
    fail("block_size is ", layout.block_size, ", but must be a power of two, 16 or more");
  }
  const int bits = static_cast<int>(layout.bits);
  const int64_t blocks = ceil_div(layout.k, layout.block_size);
  const int64_t stored_k = blocks * layout.block_size;
  const int64_t scales_in_row = layout.per_channel ? 1 : blocks;
  check_count("the weight", codes, layout, stored_k * bits / 8, "bytes");
  if (!scales) fail("a quantized weight needs scales, and there are none");
  check_count("scales", scales, layout, scales_in_row, "blocks");

  WeightView view;
  view.n = layout.n;
  view.k = layout.k;
  view.block_size = layout.per_channel ? std::max(stored_k, layout.block_size) : layout.block_size;
  view.short_groups = layout.block_size == 16;
  view.values = {.data = codes.data, .bits = bits, .row_stride = stored_k};
  view.scales = table_of(scales, scales_in_row, 1);
  view.format = &find_format(codes.dtype, bits, scales.dtype);
  if (zero_points && !view.integers()) fail("a weight of ", view.format->name, " takes no zero points");
  if (is_float(zero_points.dtype)) {
    check_count("zero_points", zero_points, layout, scales_in_row, "blocks");
    view.zero_points = {
        .data = zero_points.data, .float_type = zero_points.dtype, .row_stride = scales_in_row};
  } else if (zero_points) {
    const int64_t bytes_in_row = ceil_div(scales_in_row * bits, 8);
    check_count("zero_points", zero_points, layout, bytes_in_row, "bytes");
    view.zero_points = {.data = zero_points.data, .bits = bits, .row_stride = bytes_in_row * 8 / bits};
  }
  return view;
}

WeightView view_rotated_weight(int64_t k, const Tensor& codes, const Tensor& scales) {
  const int64_t n = codes.shape[0];
  const int64_t bytes = codes.shape[2];
  check_sides(n, k);
  if (k > kMaxRotatedDepth) fail("a rotated weight has K=", k, ", but the limit is ", kMaxRotatedDepth);
  if (codes.shape[1] != ceil_div(k, kRotation) || bytes % 8 != 1)
    fail("a rotated weight has shape ", codes.shape, ", but K=", k, " needs [N, ", ceil_div(k, kRotation),
         ", 8 * bits + 1]");
  if (!scales || scales.shape != Shape{n, 1}) fail("a rotated weight needs scales of shape ", Shape{n, 1});
  WeightView view;
  view.n = n;
  view.k = k;
  view.block_size = kSubBlock;
  view.format = &find_format(codes.dtype, bytes / 8, scales.dtype, true);
  view.values = {.data = codes.data, .bits = 8, .row_stride = codes.shape[1] * bytes};
  view.scales = table_of(scales, 1, 0);
  return view;
}

const WeightFormat* find_gguf_format(DType type, int64_t block_bytes) {
  for (const WeightFormat& format : gguf_formats()) {
    if (format.code_type == type && format.gguf->type.bytes == block_bytes) return &format;
  }
  return nullptr;
}

WeightView view_gguf_weight(int64_t k, const Tensor& blocks) {
  const Shape& shape = blocks.shape;
  WeightView view;
  view.format = shape.rank() == 3 ? find_gguf_format(blocks.dtype, shape[2]) : nullptr;
  if (!view.format) {
    fail("a quantized weight needs scales, and there are none; nor does a ", blocks.dtype,
         " weight of shape ", shape, " hold the blocks of a GGUF type");
  }
  view.n = shape[0];
  view.k = k;
  view.block_size = view.gguf()->type.size;
  check_sides(view.n, k);
  if (k % view.block_size != 0 || shape[1] != k / view.block_size) {
    fail("the weight has ", shape[1], " blocks of ", view.format->name, " in a row, each for ",
         view.block_size, " elements, but K is ", k);
  }
  view.values = {.data = blocks.data, .bits = 8, .row_stride = shape[1] * shape[2]};
  return view;
}

Table table_of(const Tensor& tensor, int64_t row_stride, int64_t column_stride) {
  const bool floats = is_float(tensor.dtype);
  return {.data = tensor.data,
          .float_type = floats ? tensor.dtype : DType::kNone,
          .bits = floats ? 0 : bits_of(tensor.dtype),
          .is_signed = tensor.dtype == DType::kInt8 || tensor.dtype == DType::kInt4,
          .row_stride = row_stride,
          .column_stride = column_stride};
}

Table zero_of(DType type) {
  static constexpr uint8_t kZero = 0;
  return table_of({type, {}, &kZero}, 0, 0);
}

WeightView view_matrix(const Tensor& matrix, bool k_first) {
  if (matrix.shape.rank() != 2) fail("the weight must be a matrix, but has shape ", matrix.shape);
  WeightView view;
  view.n = matrix.shape[k_first ? 1 : 0];
  view.k = matrix.shape[k_first ? 0 : 1];
  check_sides(view.n, view.k);
  view.block_size = round_up(std::max<int64_t>(view.k, 1), 32);
  view.values = k_first ? table_of(matrix, 1, view.n) : table_of(matrix, view.k, 1);
  if (!is_float(matrix.dtype)) view.format = &find_format(DType::kUint8, view.values.bits, DType::kFloat32);
  return view;
}

}  // namespace catlass
