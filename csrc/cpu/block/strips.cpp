#include "cpu/block/strips.h"

#include <cmath>
#include <cstring>

#include "core/buffer.h"
#include "core/scalar.h"
#include "cpu/block/weight_store.h"
#include "platform/weight_memory.h"

namespace catlass::cpu {
namespace {

// The narrow tile takes an e4m3 NaN for a number, and overflows on the largest scales. Such a B becomes fp32.
bool suits_narrow_tile(const Operand& b) {
  if (b.type != DType::kFloat8E4M3) return true;
  Operand stored = b;
  stored.k_first = false;
  if (b.k_first) std::swap(stored.lines, stored.k);
  std::vector<uint8_t> codes(stored.k);
  for (int64_t row = 0; row < stored.lines; ++row) {
    OperandReader(stored, kPortableTiles).read_code_lines({row, row + 1}, {0, stored.k}, codes.data(), 0);
    if (Fp8::holds_nan(codes.data(), stored.k)) return false;
  }
  for (int64_t line = 0; b.fine_scales && line < b.lines; ++line) {
    for (int64_t block = 0; block * kMxBlock < b.k; ++block) {
      if (std::abs(b.block_scale(line, block)) >= 0x1p120f) return false;
    }
  }
  return true;
}

}  // namespace

Strips::Strips(const Operand& b, const Tiles& tiles, Lifetime lifetime)
    : PackedWeight(b.lines, b.k),
      type_(suits_narrow_tile(b) ? b.type : DType::kFloat32),
      rounding_(b.rounding),
      is_sparse_(b.is_sparse) {
  const int64_t depth = round_up(b.k, kMxBlock);
  strip_bytes_ = code_bytes_ = depth * kStrip * bits_of(type_) / 8;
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
  const auto write = [&](int64_t strip, uint8_t* out) { write_to(out, b, strip, tiles); };
  memory_ = lifetime == Lifetime::kConstant ? store_weight({count(), strip_bytes_, write}, lifetime)
                                            : allocate_weight(bytes(), lifetime);
}

void Strips::write_to(uint8_t* out, const Operand& b, int64_t strip, const Tiles& tiles) const {
  const OperandReader reader(b, tiles);
  const Range lines = piece(b.lines, kStrip, strip);
  std::memset(out, 0, strip_bytes_);
  if (is_sparse_) return write_sparse(b, lines, out);
  for (const Range depth : Chunks{{0, b.k}, kSlab}) {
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
      uint8_t* words = out + k / 8 * 4 * kStrip + Nibbles::field(k % 8) / 2;
      for (int64_t line = 0; line < lines.size(); ++line)
        words[4 * line] |= column[line * kSlab] << (Nibbles::field(k % 8) % 2 * 4);
    } else {
      for (int64_t line = 0; line < lines.size(); ++line) out[k * kStrip + line] = column[line * kSlab];
    }
  }
}

void Strips::write_integers(const OperandReader& reader, Range lines, Range depth, uint8_t* out) const {
  if (!holds_nibbles())
    return reader.read_code_panels(lines, depth, out + depth.begin * kLanes, panel_bytes());
  uint8_t codes[kStripPanels][kSlab * kLanes] = {};
  reader.read_code_panels(lines, depth, codes[0], sizeof codes[0]);
  for (int panel = 0; panel < kStripPanels; ++panel) {
    uint8_t* to = out + panel * panel_bytes() + depth.begin * kLanes / 2;
    for (int64_t pair = 0; pair < ceil_div(depth.size(), 8); ++pair, to += kVectorBytes) {
      const uint8_t* from = codes[panel] + 2 * pair * kVectorBytes;
      for (int i = 0; i < kVectorBytes; ++i) to[i] = from[i] | from[kVectorBytes + i] << 4;
    }
  }
}

void Strips::write_sparse(const Operand& b, Range lines, uint8_t* out) const {
  const int64_t size = size_of(type_);
  for (int64_t column = 0; column < lines.size(); ++column) {
    const auto* dense = static_cast<const uint8_t*>(advance(b.data, type_, b.place(lines.begin + column, 0)));
    for (int64_t run = 0; run < b.k / 4; ++run, dense += 4 * size) {
      // An empty slot has value 0 and position 0. If two fp16 slots share a position, the first counts.
      for (int position = 0, slot = run % 2 * 2; position < 4; ++position) {
        const uint8_t* value = dense + position * size;
        if (size == 1 ? !value[0] : !value[0] && !(value[1] & 0x7f)) continue;
        if (size == 1) {
          uint8_t* byte = out + column / kLanes * panel_bytes() + run / 8 * kSparseBlockBytes +
                          column % kLanes * 4 + slot;
          *byte |= position << run % 8 / 2 * 2;
          byte[(1 + run % 8 / 2) * 4 * kLanes] = *value;
        } else {
          uint8_t* pairs = out + run / 2 * kSparseHalvesBytes;
          pairs[column] |= position << 2 * slot;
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
