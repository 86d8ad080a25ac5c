#include "cpu/block/rotated_panels.h"

#include <cstring>

#include "cpu/block/weight_store.h"

namespace catlass::cpu {
namespace {

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kBlocksInVector = 8;

// From a block in a tensor to its column of a panel.
template <int Bits>
void write_block(const uint8_t* stored, uint8_t* column) {
  uint32_t from[Bits], to[Bits] = {};
  std::memcpy(from, stored, sizeof from);
#pragma GCC unroll 8
  for (int step = 0; step < kBlockSteps; ++step) {
    uint32_t codes = 0;
#pragma GCC unroll 3
    for (int index = 0; index < kFieldsInCode; ++index) {
      const CodeField field = RotatedCodes{Bits}.field(step, index);
      if (field.width) codes |= (from[field.word] >> field.from & field.mask(0)) << field.place;
    }
#pragma GCC unroll 3
    for (int index = 0; index < kFieldsInCode; ++index) {
      const CodeField field = packed_field(Bits, step, index);
      if (field.width) to[field.word] |= (codes >> field.place & field.mask(0)) << field.from;
    }
  }
  for (int word = 0; word < Bits; ++word) std::memcpy(column + word * kVectorBytes, to + word, 4);
}

int read_code(const uint8_t* column, int bits, int i) {
  int code = 0;
  for (int index = 0; index < kFieldsInCode; ++index)
    code |= packed_field(bits, i / 4, index).read(column, kVectorBytes, i % 4);
  return code;
}

void write_panel(const WeightView& weight, const PanelFormat& format, int64_t panel, uint8_t* out) {
  const int bits = format.bits;
  std::memset(out, 0, format.panel_bytes);
  for (int lane = 0; lane < piece(weight.n, kLanes, panel).size(); ++lane) {
    const float scale = weight.scale(panel * kLanes + lane, 0);
    std::memcpy(out + 4 * lane, &scale, 4);
    const auto* stored = static_cast<const uint8_t*>(weight.values.from_row(panel * kLanes + lane).data);
    uint8_t* to = out + format.header_bytes + 4 * lane;
    for (int64_t block = 0; block < format.groups_in_block; block += 2) {
      for (int half = 0; half < 2; ++half, stored += 4 * bits, to += bits * kVectorBytes) {
        if (bits == 5) {
          write_block<5>(stored, to);
        } else if (bits == 6) {
          write_block<6>(stored, to);
        } else {
          for (int word = 0; word < bits; ++word) std::memcpy(to + word * kVectorBytes, stored + 4 * word, 4);
        }
      }
      const uint8_t subs = *stored++;
      if (bits < 8)
        out[(1 + block / kBlocksInVector) * kVectorBytes + 4 * lane + block % kBlocksInVector / 2] = subs;
    }
  }
}

PanelFormat rotated_format(int bits, int64_t k) {
  const int64_t blocks = round_up(k, kRotation) / kSubBlock;
  const int header_bytes =
      static_cast<int>(1 + (bits < 8 ? ceil_div(blocks, kBlocksInVector) : 0)) * kVectorBytes;
  const auto format = std::ranges::find_if(
      weight_formats(), [&](const WeightFormat& own) { return own.is_rotated && own.bits == bits; });
  return {.index = static_cast<int>(format - weight_formats().begin()),
          .bits = bits,
          .header_type = DType::kFloat32,
          .shifted = false,
          .header_bytes = header_bytes,
          .group = kSubBlock,
          .groups_in_block = blocks,
          .panel_bytes = header_bytes + blocks * bits * kVectorBytes};
}

}  // namespace

WeightPtr pack_rotated(const WeightView& weight, Lifetime lifetime) {
  const PanelFormat format = rotated_format(weight.format->bits, weight.k);
  const Pieces panels = {ceil_div(weight.n, kLanes), format.panel_bytes,
                         [&](int64_t panel, uint8_t* out) { write_panel(weight, format, panel, out); }};
  return std::make_shared<const Panels>(weight, format, store_weight(panels, lifetime));
}

RotatedRun rotated_run(const Panels& weight, Range panels, Range depth) {
  const PanelFormat& format = weight.format;
  const uint8_t* first = weight.panel(panels.begin);
  const int64_t block = depth.begin / kSubBlock;
  return {.subs = first + kVectorBytes,
          .codes = first + format.header_bytes + block * format.bits * kVectorBytes,
          .panel_bytes = format.panel_bytes,
          .bits = format.bits,
          .panels = static_cast<int>(panels.size()),
          .first_block = block,
          .blocks = depth.size() / kSubBlock};
}

void read_rotated_row(const Panels& weight, int64_t row, const Tiles& tiles, float* out) {
  const RotatedCodes codes = {weight.format.bits};
  const uint8_t* column = weight.panel(row / kLanes) + 4 * (row % kLanes);
  float scale;
  std::memcpy(&scale, column, 4);
  for (int64_t first = 0; first < weight.k; first += kRotation) {
    float group[kRotation];
    for (int64_t half = 0, block = first / kSubBlock; half < 2; ++half, ++block) {
      const int subs =
          codes.bits < 8 ? column[(1 + block / kBlocksInVector) * kVectorBytes + block % kBlocksInVector / 2]
                         : 0;
      const int sub = codes.sub_scale(subs >> 4 * half & 15);
      const uint8_t* words = column + weight.format.header_bytes + block * codes.bits * kVectorBytes;
      for (int i = 0; i < kSubBlock; ++i) {
        const int code =
            codes.bits == 8 ? words[i / 4 * kVectorBytes + i % 4] : read_code(words, codes.bits, i);
        group[half * kSubBlock + i] = static_cast<float>((code * codes.step() - codes.centre()) * sub);
      }
    }
    // Integers are rotated exactly, so the only rounding is that of the scale.
    tiles.rotated.rotate(group, kRotation, group);
    for (int64_t i = 0; i < std::min<int64_t>(kRotation, weight.k - first); ++i)
      out[first + i] = group[i] * scale;
  }
}

}  // namespace catlass::cpu
