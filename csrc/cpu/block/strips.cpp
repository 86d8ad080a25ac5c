#include "cpu/block/strips.h"

#include <cmath>
#include <cstring>

#include "core/buffer.h"
#include "core/scalar.h"
#include "cpu/block/weight_store.h"
#include "platform/weight_memory.h"

namespace catlass::cpu {
namespace {

// The narrow tile reads e4m3 without a test for NaN, and multiplies its scales by 256.
bool suits_narrow_tile(const Operand& b) {
  if (b.type != DType::kFloat8E4M3) return true;
  Operand stored = b;
  if (b.k_first) std::swap(stored.lines, stored.k), stored.k_first = false;
  std::vector<uint8_t> codes(stored.k);
  uint8_t nans = 0;
  for (int64_t row = 0; row < stored.lines; ++row) {
    OperandReader(stored, kPortableTiles).read_code_lines({row, row + 1}, {0, stored.k}, codes.data(), 0);
    for (const uint8_t code : codes) nans |= (code & 0x7f) == 0x7f;
  }
  for (int64_t line = 0; b.fine_scales && line < b.lines; ++line) {
    for (int64_t block = 0; block * kMxBlock < b.k; ++block) {
      if (std::abs(b.block_scale(line, block)) >= 0x1p120f) return false;
    }
  }
  return !nans;
}

}  // namespace

Strips::Strips(const Operand& b, const Tiles& tiles) {
  measure(b);
  const auto write = [&](int64_t strip, uint8_t* out) { write_to(out, b, strip, tiles); };
  memory_ = store_weight({count, strip_bytes_, write}, Lifetime::kConstant);
}

Strips::Strips(const Operand& b) {
  measure(b);
  memory_ = allocate_weight(bytes, Lifetime::kOneRun);
}

void Strips::measure(const Operand& b) {
  count = ceil_div(b.lines, kStrip);
  type_ = suits_narrow_tile(b) ? b.type : DType::kFloat32;
  rounding_ = b.rounding;
  const int64_t depth = round_up(b.k, kMxBlock);
  strip_bytes_ = code_bytes_ = depth * kStrip * bits_of(type_) / 8;
  is_sparse_ = b.is_sparse;
  if (is_sparse_) {
    strip_bytes_ = code_bytes_ = b.is_integer() ? depth / kSparseBlock * kSparseBlockBytes * kStripPanels
                                                : depth / 8 * kSparseHalvesBytes;
  } else if (is_narrow() && b.factors) {
    affine_ = true;
    scale_type_ = DType::kFloat32;
    strip_bytes_ += 2 * kStrip * sizeof(float);
  } else if (is_narrow() && b.fine_scales) {
    // A power of two needs no more than bfloat16.
    scale_type_ = b.coarse_scales ? DType::kFloat32 : DType::kBfloat16;
    strip_bytes_ += depth / kMxBlock * kStrip * size_of(scale_type_);
  }
  bytes = checked_product(count, strip_bytes_);
}

void Strips::write_to(uint8_t* out, const Operand& b, int64_t strip, const Tiles& tiles) const {
  const OperandReader reader(b, tiles);
  const Range lines = piece(b.lines, kStrip, strip);
  std::memset(out, 0, strip_bytes_);
  if (is_sparse_) return write_sparse(b, lines, out);
  for (int64_t slab = 0; slab * kSlab < b.k; ++slab) {
    const Range depth = piece(b.k, kSlab, slab);
    if (b.is_integer()) {
      write_integers(reader, lines, depth, out);
    } else if (is_narrow()) {
      write_narrow(reader, lines, depth, out);
    } else {
      write_floats(reader, lines, depth, out, tiles);
    }
  }
  if (scale_type_ != DType::kNone) write_scales(b, lines, out + code_bytes_);
}

void Strips::write_floats(const OperandReader& reader, Range lines, Range depth, uint8_t* out,
                          const Tiles& tiles) const {
  alignas(kCacheLine) float decoded[kSlab * kStrip];
  const FloatSlab slab = reader.read_slab(lines, depth, decoded);
  const int64_t at_once = slab.panel_stride == kLanes ? kStrip : kLanes;
  for (int64_t k = 0; k < depth.size(); ++k) {
    for (int64_t first = 0; first < lines.size(); first += at_once) {
      tiles.convert(decoded + k * slab.k_stride + first / kLanes * slab.panel_stride, DType::kFloat32,
                    advance(out, type_, (depth.begin + k) * kStrip + first), type_,
                    std::min(at_once, lines.size() - first));
    }
  }
}

void Strips::write_narrow(const OperandReader& reader, Range lines, Range depth, uint8_t* out) const {
  uint8_t codes[kStrip][kSlab];
  reader.read_code_lines(lines, depth, codes[0], kSlab);
  for (int64_t k = depth.begin; k < depth.end; ++k) {
    const uint8_t* column = &codes[0][k - depth.begin];
    if (type_ == DType::kFloat4E2M1) {
      uint8_t* words = out + k / 8 * 4 * kStrip + k % 8 / 2;
      for (int64_t line = 0; line < lines.size(); ++line)
        words[4 * line] |= column[line * kSlab] << (k % 2 * 4);
    } else {
      for (int64_t line = 0; line < lines.size(); ++line) out[k * kStrip + line] = column[line * kSlab];
    }
  }
}

void Strips::write_integers(const OperandReader& reader, Range lines, Range depth, uint8_t* out) const {
  if (!holds_nibbles())
    return reader.read_code_panels(lines, depth, out + depth.begin * kLanes, panel_bytes());
  constexpr int64_t kVector = 4 * kLanes;
  uint8_t codes[kStripPanels][kSlab * kLanes] = {};
  reader.read_code_panels(lines, depth, codes[0], sizeof codes[0]);
  for (int panel = 0; panel < kStripPanels; ++panel) {
    uint8_t* to = out + panel * panel_bytes() + depth.begin * kLanes / 2;
    for (int64_t pair = 0; pair < ceil_div(depth.size(), 8); ++pair, to += kVector) {
      const uint8_t* from = codes[panel] + 2 * pair * kVector;
      for (int i = 0; i < kVector; ++i) to[i] = from[i] | from[kVector + i] << 4;
    }
  }
}

void Strips::write_sparse(const Operand& b, Range lines, uint8_t* out) const {
  const int64_t size = size_of(type_);
  for (int64_t column = 0; column < lines.size(); ++column) {
    const auto* dense = static_cast<const uint8_t*>(advance(b.data, type_, b.place(lines.begin + column, 0)));
    for (int64_t run = 0; run < b.k / 4; ++run, dense += 4 * size) {
      // A slot that stays empty has the value 0 and the place 0. In fp16 the first slot beats it.
      for (int place = 0, slot = run % 2 * 2; place < 4; ++place) {
        const uint8_t* value = dense + place * size;
        if (size == 1 ? !value[0] : !value[0] && !(value[1] & 0x7f)) continue;
        if (size == 1) {
          uint8_t* byte = out + column / kLanes * panel_bytes() + run / 8 * kSparseBlockBytes +
                          column % kLanes * 4 + slot;
          *byte |= place << run % 8 / 2 * 2;
          byte[(1 + run % 8 / 2) * 4 * kLanes] = *value;
        } else {
          uint8_t* pairs = out + run / 2 * kSparseHalvesBytes;
          pairs[column] |= place << 2 * slot;
          std::memcpy(pairs + kStrip + 2 * (slot * kStrip + column), value, 2);
        }
        ++slot;
      }
    }
  }
}

void Strips::write_scales(const Operand& b, Range lines, uint8_t* out) const {
  if (affine_) {
    std::memcpy(out, b.factors + lines.begin, lines.size() * sizeof(float));
    std::memcpy(out + kStrip * sizeof(float), b.offsets + lines.begin, lines.size() * sizeof(float));
    return;
  }
  for (int64_t block = 0; block * kMxBlock < b.k; ++block) {
    for (int64_t line = 0; line < lines.size(); ++line)
      write_float(out, scale_type_, block * kStrip + line, b.block_scale(lines.begin + line, block));
  }
}

FloatSlab Strips::floats(int64_t strip, int64_t k) const {
  return {advance(at(strip), type_, k * kStrip), type_, kLanes, kStrip};
}

NarrowRun Strips::narrow(int64_t strip, Range depth) const {
  const uint8_t* scales = at(strip) + code_bytes_;
  return {.codes = at(strip),
          .type = type_,
          .first = depth.begin,
          .depth = round_up(depth.size(), kMxBlock),
          .scales = scale_type_ == DType::kNone ? nullptr : scales,
          .scale_type = scale_type_,
          .offsets = affine_ ? reinterpret_cast<const float*>(scales) + kStrip : nullptr,
          .rounding = rounding_};
}

}  // namespace catlass::cpu
