#include "cpu/block/panels.h"

#include <cmath>
#include <cstring>

#include "core/narrow.h"
#include "core/scalar.h"
#include "cpu/block/weight_store.h"

namespace catlass::cpu {
namespace {

bool fits_fp16(float value) { return widen_fp16(narrow_fp16(value)) == value; }

float shift_of(const WeightView& weight, int64_t row, int64_t block) {
  return static_cast<float>(1 << (weight.values.bits - 1)) - weight.zero_point(row, block);
}

const uint8_t* stored_row(const WeightView& weight, int64_t row) {
  return static_cast<const uint8_t*>(weight.values.from_row(row).data);
}

float scale_of(const WeightView& weight, int64_t row, int64_t block) {
  const auto holds_nan = weight.format->holds_nan;
  const Range depth = piece(weight.k, weight.block_size, block);
  if (holds_nan && holds_nan(stored_row(weight, row) + depth.begin, depth.size())) return NAN;
  return weight.scale(row, block);
}

// A scale that is a power of two may be held as one int8: the exponent of twice the scale.
int exponent_of(float scale) { return std::ilogb(scale) + 1; }

bool fits_exponents(const WeightView& weight, int64_t blocks) {
  if (!weight.format->has_e8m0_scales) return false;
  for (int64_t row = 0; row < weight.n; ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      if (!(scale_of(weight, row, block) < 0x1p127f)) return false;
    }
  }
  return true;
}

float read_scale(const uint8_t* header, DType type, int lane) {
  if (type == DType::kInt8) return power_of_two(static_cast<int8_t>(header[lane]) - 1);
  return read_float(header, type, lane);
}

void write_scale(uint8_t* header, DType type, int lane, float scale) {
  if (type != DType::kInt8) return write_float(header, type, lane, scale);
  header[lane] = static_cast<uint8_t>(exponent_of(scale));
}

// The format whose tiles read the packed weight.
const WeightFormat* packed_codes(const WeightView& weight) {
  const WeightFormat* format = weight.format;
  if (!weight.gguf() || weight.gguf()->index != GgufLayout::kPlain) return format;
  return &find_format(DType::kUint8, format->bits, format->has_e8m0_scales ? DType::kUint8 : DType::kFloat16);
}

PanelFormat gguf_panel_format(const WeightView& weight) {
  const GgufType& type = weight.gguf()->type;
  const WeightFormat* codes = packed_codes(weight);
  return {.index = codes->gguf ? codes->gguf->index : static_cast<int>(codes - weight_formats().data()),
          .bits = type.bits(),
          .header_type = type.has_e8m0_scale ? DType::kInt8 : DType::kFloat16,
          .shifted = false,
          .header_bytes = kLanes * (type.float_bytes() + type.sub_scale_bytes()),
          .group = kSubBlock,
          .groups_in_block = type.size / kSubBlock,
          .panel_bytes = kLanes * weight.values.row_stride,
          .is_e2m1 = codes->is_e2m1()};
}

// Picks the smallest header that loses nothing.
PanelFormat choose_format(const WeightView& weight) {
  if (weight.gguf()) return gguf_panel_format(weight);
  PanelFormat format = {};
  if (!weight.format) {
    const int64_t depth = weight.paired ? round_up(weight.k, kPairedDepth) : weight.k;
    format.panel_bytes = depth * kLanes * size_of(weight.values.float_type);
    return format;
  }
  format.index = static_cast<int>(weight.format - weight_formats().data());
  format.group = weight.activation_group();
  if (weight.rotated()) {
    format.bits = weight.format->bits;
    format.groups_in_block = round_up(weight.k, kRotation) / kSubBlock;
    format.header_type = DType::kFloat32;
    format.header_bytes = rotated_header_bytes(format.bits, format.groups_in_block);
    format.panel_bytes = format.header_bytes + format.groups_in_block * format.bits * kVectorBytes;
    return format;
  }
  const int64_t blocks = ceil_div(weight.k, weight.block_size);
  const bool has_zero_points = weight.zero_points.data;
  const bool has_exponents = fits_exponents(weight, blocks);
  const bool has_narrow_scales = has_exponents || weight.scales.float_type == DType::kFloat16;
  bool all_fit = true;
  for (int64_t row = 0; row < weight.n && (has_zero_points || (all_fit && !has_narrow_scales)); ++row) {
    for (int64_t block = 0; block < blocks; ++block) {
      const float shift = has_zero_points ? shift_of(weight, row, block) : 0.0f;
      format.shifted |= shift != 0;
      all_fit = all_fit && fits_fp16(shift) && fits_fp16(weight.scale(row, block));
    }
  }
  format.bits = weight.format->layout->bits;
  format.groups_in_block = weight.block_size / format.group;
  format.is_e2m1 = weight.format->is_e2m1();
  format.header_type = has_exponents ? DType::kInt8 : all_fit ? DType::kFloat16 : DType::kFloat32;
  format.header_bytes = static_cast<int>(kLanes * size_of(format.header_type)) * (format.shifted ? 2 : 1);
  format.panel_bytes =
      blocks * format.header_bytes + round_up(weight.k, format.group) * kLanes * format.bits / 8;
  return format;
}

// In the functions below, `rows` is a view of one panel's rows of the weight.

template <class Element>
void write_floats(const WeightView& rows, uint8_t* out) {
  const Table values = rows.values;
  const Element* from = static_cast<const Element*>(values.data);
  for (int64_t k = 0; k < rows.k; ++k) {
    Element lanes[kLanes] = {};
    for (int lane = 0; lane < rows.n; ++lane)
      lanes[lane] = from[lane * values.row_stride + k * values.column_stride];
    std::memcpy(out + k * sizeof lanes, lanes, sizeof lanes);
  }
}

// Here `rows` are those of a whole strip.
void write_pairs(const WeightView& rows, const PanelFormat& format, uint8_t* out) {
  std::memset(out, 0, kStripPanels * format.panel_bytes);
  uint16_t* halves = reinterpret_cast<uint16_t*>(out);
  for (int64_t row = 0; row < rows.n; ++row) {
    const auto* from = static_cast<const uint16_t*>(rows.values.from_row(row).data);
    for (int64_t k = 0; k < rows.k; ++k)
      halves[(k / 2 * kStrip + row) * 2 + k % 2] = from[k * rows.values.column_stride];
  }
}

void write_header(const WeightView& rows, const PanelFormat& format, int64_t block, uint8_t* out) {
  std::memset(out, 0, format.header_bytes);
  for (int lane = 0; lane < rows.n; ++lane) {
    write_scale(out, format.header_type, lane, scale_of(rows, lane, block));
    if (format.shifted) write_float(out, format.header_type, kLanes + lane, shift_of(rows, lane, block));
  }
}

// Writes one vector of codes, from k on.
void write_codes(const WeightView& rows, int bits, int64_t k, uint8_t* out) {
  const Table& values = rows.values;
  const int in_word = 32 / bits;
  uint32_t words[kLanes] = {};
  const bool stored_as_words =
      values.bits == bits && values.column_stride == 1 && values.row_stride * bits % 8 == 0;
  if (stored_as_words && k + in_word <= rows.k) {
    const int64_t row_bytes = values.row_stride * bits / 8;
    const uint8_t* from = static_cast<const uint8_t*>(values.data) + k * bits / 8;
    const uint32_t signs = !values.is_signed ? 0 : bits == 4 ? 0x88888888 : 0x80808080;
    for (int lane = 0; lane < rows.n; ++lane) {
      std::memcpy(&words[lane], from + lane * row_bytes, 4);
      words[lane] ^= signs;
    }
  } else {
    // Integers that are packed in more bits move up, so that their middle code stays in the middle.
    const int zero = rows.integers() ? 1 << (bits - 1) : 0;
    const int offset = rows.integers() ? zero - (1 << (values.bits - 1)) : 0;
    for (int lane = 0; lane < rows.n; ++lane) {
      for (int i = 0; i < in_word; ++i) {
        const uint32_t code = k + i < rows.k ? values.code(lane, k + i) + offset : zero;
        words[lane] |= code << (i * bits);
      }
    }
  }
  rows.format->layout->write(words, out);
}

void write_panel(const WeightView& rows, const PanelFormat& format, uint8_t* out) {
  if (rows.values.float_type == DType::kFloat32) return write_floats<float>(rows, out);
  if (!rows.format) return write_floats<uint16_t>(rows, out);
  if (rows.gguf()) {
    if (rows.n < kLanes) std::memset(out, 0, format.panel_bytes);
    for (int lane = 0; lane < rows.n; ++lane)
      rows.gguf()->write(stored_row(rows, lane), rows.k / rows.block_size, lane, out);
    return;
  }
  if (rows.rotated()) {
    std::memset(out, 0, format.panel_bytes);
    write_header(rows, format, 0, out);
    for (int lane = 0; lane < rows.n; ++lane)
      rows.format->rotated_layout->write(stored_row(rows, lane), format.groups_in_block, out + 4 * lane);
    return;
  }
  for (const Range block : Chunks{{0, round_up(rows.k, format.group)}, rows.block_size}) {
    write_header(rows, format, block.begin / rows.block_size, out);
    out += format.header_bytes;
    for (int64_t k = block.begin; k < block.end; k += 32 / format.bits, out += kVectorBytes)
      write_codes(rows, format.bits, k, out);
  }
}

}  // namespace

Panels::Panels(const WeightView& weight, Lifetime lifetime)
    : PackedWeight(weight.n, weight.k),
      float_type(weight.values.float_type),
      paired(weight.paired),
      codes(packed_codes(weight)),
      format(choose_format(weight)) {
  const int64_t panels = paired ? kStripPanels : 1;
  const auto write = [&](int64_t index, uint8_t* out) {
    const WeightView rows = weight.only_rows(piece(n, panels * kLanes, index));
    paired ? write_pairs(rows, format, out) : write_panel(rows, format, out);
  };
  memory_ = store_weight({ceil_div(n, panels * kLanes), panels * format.panel_bytes, write}, lifetime);
}

void Panels::read_scales(Range panels, const Tiles& tiles, float* out) const {
  for (int64_t index = panels.begin; index < panels.end; ++index, out += kLanes)
    tiles.convert(panel(index), format.header_type, out, DType::kFloat32, kLanes);
}

void Panels::read_row(int64_t row, const Tiles& tiles, float* out) const {
  if (rotated()) return read_rotated_row(row, tiles, out);
  if (has_gguf_tile()) return read_gguf_row(row, tiles, out);
  const uint8_t* header = panel(row / kLanes);
  const int lane = row % kLanes;
  if (!quantized()) {
    for (int64_t i = 0; i < k; ++i) out[i] = read_float(header, float_type, i * kLanes + lane);
    return;
  }
  const auto level = codes->level;
  for (const Range block : Chunks{{0, k}, format.groups_in_block * format.group}) {
    const float scale = read_scale(header, format.header_type, lane);
    const float shift = format.shifted ? read_float(header, format.header_type, kLanes + lane) : 0.0f;
    const float offset = shift - static_cast<float>(1 << (format.bits - 1));
    const uint8_t* vectors = header + format.header_bytes;
    for (const Range depth : Chunks{block, 16}) {
      uint8_t run[16];
      codes->layout->read(vectors, lane, run);
      vectors += 16 * kLanes * format.bits / 8;
      for (int64_t i = 0; i < depth.size(); ++i)
        out[depth.begin + i] = (level ? level(run[i]) : static_cast<float>(run[i]) + offset) * scale;
    }
    header = vectors;
  }
}

void Panels::read_rotated_row(int64_t row, const Tiles& tiles, float* out) const {
  const uint8_t* column = panel(row / kLanes) + 4 * (row % kLanes);
  const float scale = read_float(column, DType::kFloat32, 0);
  for (const Range depth : Chunks{{0, k}, kRotation}) {
    float levels[kRotation];
    for (int64_t i = 0; i < kRotation; i += kSubBlock)
      codes->rotated_layout->read(column, format.groups_in_block, (depth.begin + i) / kSubBlock, levels + i);
    // Integers are rotated exactly, so the only rounding is that of the scale.
    tiles.rotated.rotate(levels, kRotation, levels);
    for (int64_t i = 0; i < depth.size(); ++i) out[depth.begin + i] = levels[i] * scale;
  }
}

// A vector decodes all 16 rows of the panel in the time that one would take.
void Panels::read_gguf_row(int64_t row, const Tiles& tiles, float* out) const {
  constexpr int64_t kDepth = 256;
  const int64_t index = row / kLanes;
  for (const Range depth : Chunks{{0, k}, kDepth}) {
    float values[kDepth][kLanes];
    tiles.gguf.widen(run({index, index + 1}, depth), values[0]);
    for (int64_t i = 0; i < depth.size(); ++i) out[depth.begin + i] = values[i][row % kLanes];
  }
}

}  // namespace catlass::cpu
