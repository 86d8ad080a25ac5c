#include "cpu/block/panel_writer.h"

#include <cmath>
#include <cstring>

#include "core/scalar.h"

namespace catlass::cpu {
namespace {

bool fits_fp16(float value) { return widen_fp16(narrow_fp16(value)) == value; }

float shift_of(const WeightView& weight, int64_t row, int64_t block) {
  return static_cast<float>(1 << (weight.values.bits - 1)) - weight.zero_point(row, block);
}

PanelFormat choose_format(const WeightView& weight) {
  PanelFormat format = {};
  if (!weight.format) {
    format.panel_bytes = weight.k * kLanes * size_of(weight.values.float_type);
    return format;
  }
  const int64_t blocks = ceil_div(weight.k, weight.block_size);
  const bool has_zero_points = weight.zero_points.data;
  const bool fp16_scales = weight.scales.float_type == DType::kFloat16;
  bool narrow = true;
  for (int64_t row = 0; row < weight.n && (has_zero_points || (narrow && !fp16_scales)); ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      const float shift = has_zero_points ? shift_of(weight, row, block) : 0.0f;
      format.shifted |= shift != 0;
      narrow = narrow && fits_fp16(shift) && fits_fp16(weight.scale(row, block));
    }
  }
  format.index = static_cast<int>(weight.format - weight_formats().data());
  format.bits = weight.format->layout->bits;
  format.header_type = narrow ? DType::kFloat16 : DType::kFloat32;
  format.header_bytes = static_cast<int>(kLanes * size_of(format.header_type)) * (format.shifted ? 2 : 1);
  format.group = weight.activation_group();
  format.groups_in_block = weight.block_size / format.group;
  format.panel_bytes =
      blocks * format.header_bytes + round_up(weight.k, format.group) * kLanes * format.bits / 8;
  return format;
}

float scale_of(const WeightView& weight, int64_t row, int64_t block) {
  if (const auto holds_nan = weight.format->holds_nan) {
    const Range span = piece(weight.k, weight.block_size, block);
    if (holds_nan(static_cast<const uint8_t*>(weight.values.from_row(row).data) + span.begin, span.size()))
      return NAN;
  }
  return weight.scale(row, block);
}

template <class Element>
void gather_floats(const Table& values, int64_t first_row, int rows, int64_t depth, uint8_t* out) {
  const Element* from = static_cast<const Element*>(values.data) + first_row * values.row_stride;
  for (int64_t k = 0; k < depth; ++k) {
    Element lanes[kLanes] = {};
    for (int lane = 0; lane < rows; ++lane)
      lanes[lane] = from[lane * values.row_stride + k * values.column_stride];
    std::memcpy(out + k * sizeof lanes, lanes, sizeof lanes);
  }
}

}  // namespace

PanelWriter::PanelWriter(const WeightView& weight) : weight(weight), format(choose_format(weight)) {}

void PanelWriter::write(int64_t panel, uint8_t* out) const {
  const int64_t first_row = panel * kLanes;
  const int rows = static_cast<int>(piece(weight.n, kLanes, panel).size());
  if (!weight.format) return write_floats(first_row, rows, out);
  const int64_t depth = round_up(weight.k, format.group);
  for (int64_t block = 0; block * weight.block_size < depth; ++block) {
    write_header(first_row, rows, block, out);
    out += format.header_bytes;
    const Range span = piece(depth, weight.block_size, block);
    for (int64_t k = span.begin; k < span.end; k += 32 / format.bits, out += 4 * kLanes) {
      write_codes(first_row, rows, k, out);
    }
  }
}

void PanelWriter::write_floats(int64_t first_row, int rows, uint8_t* out) const {
  const auto gather =
      weight.values.float_type == DType::kFloat32 ? gather_floats<float> : gather_floats<uint16_t>;
  gather(weight.values, first_row, rows, weight.k, out);
}

void PanelWriter::write_header(int64_t first_row, int rows, int64_t block, uint8_t* out) const {
  std::memset(out, 0, format.header_bytes);
  for (int lane = 0; lane < rows; ++lane) {
    write_float(out, format.header_type, lane, scale_of(weight, first_row + lane, block));
    if (format.shifted)
      write_float(out, format.header_type, kLanes + lane, shift_of(weight, first_row + lane, block));
  }
}

// One 64-byte vector, from k on.
void PanelWriter::write_codes(int64_t first_row, int rows, int64_t k, uint8_t* out) const {
  const Table& values = weight.values;
  const int bits = format.bits, in_word = 32 / bits;
  uint32_t words[kLanes] = {};
  const bool stored_as_words =
      values.bits == bits && values.column_stride == 1 && values.row_stride * bits % 8 == 0;
  if (stored_as_words && k + in_word <= weight.k) {
    const int64_t row_bytes = values.row_stride * bits / 8;
    const uint8_t* from = static_cast<const uint8_t*>(values.data) + first_row * row_bytes + k * bits / 8;
    const uint32_t signs = !values.is_signed ? 0 : bits == 4 ? 0x88888888 : 0x80808080;
    for (int lane = 0; lane < rows; ++lane) {
      std::memcpy(&words[lane], from + lane * row_bytes, 4);
      words[lane] ^= signs;
    }
  } else {
    // Integers that are packed in more bits move up, so that their middle code stays in the middle.
    const int zero = weight.integers() ? 1 << (bits - 1) : 0,
              raise = zero ? zero - (1 << (values.bits - 1)) : 0;
    for (int lane = 0; lane < rows; ++lane) {
      for (int i = 0; i < in_word; ++i) {
        const uint32_t code = k + i < weight.k ? values.code(first_row + lane, k + i) + raise : zero;
        words[lane] |= code << (i * bits);
      }
    }
  }
  weight.format->layout->write(words, out);
}

}  // namespace catlass::cpu
