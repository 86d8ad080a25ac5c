#include "formats/gguf_panels.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/scalar.h"

namespace catlass {
namespace {

// A panel holds an e8m0 scale as the exponent of twice the scale, in an int8.
constexpr int kExponentBias = 126;

uint16_t half_at(const uint8_t* bytes) {
  uint16_t half;
  std::memcpy(&half, bytes, sizeof half);
  return half;
}

// The fields of four consecutive k, one in each byte.
CATLASS_INLINE uint32_t four_fields(GgufPlane plane, const uint8_t* block, int k) {
  uint32_t fields = 0;
  if (plane.width == 0) return 0;
  if (plane.run < 4) {
    for (int i = 0; i < 4; ++i) fields |= uint32_t{plane.read(block, k + i)} << 8 * i;
    return fields;
  }
  std::memcpy(&fields, block + plane.byte(k), sizeof fields);
  return fields >> plane.shift(k) & plane.mask() * 0x01010101u;
}

template <class Type>
CATLASS_INLINE uint32_t four_codes(const uint8_t* block, int k) {
  constexpr GgufType kType = Type::kType;
  const uint32_t low = four_fields(kType.low, block, k);
  if (kType.bits() == 8) return low ^ 0x80808080u;
  return low | four_fields(kType.high, block, k) << kType.low.width;
}

template <class Type>
float value(const uint8_t* row, int64_t k_in_row) {
  constexpr GgufType kType = Type::kType;
  const uint8_t* block = row + k_in_row / kType.size * kType.bytes;
  const int k = static_cast<int>(k_in_row % kType.size);
  const int code = four_codes<Type>(block, k - k % 4) >> 8 * (k % 4) & 255;
  const int level = Type::kType.has_table() ? kType.levels[code] : code - kType.centre;
  float scale = kType.has_e8m0_scale ? widen_e8m0(block[0]) / 2 : widen_fp16(half_at(block + kType.scale_at));
  float minimum = kType.has_minimum() ? widen_fp16(half_at(block + kType.minimum_at)) : 0.0f;
  if constexpr (kType.sub_scale_bytes() > 0) {
    const uint8_t* sub_scales = block + kType.sub_scales_at;
    scale *= static_cast<int8_t>(Type::sub_scale(sub_scales, k / kType.sub_block));
    if constexpr (kType.has_minimum())
      minimum *= static_cast<int8_t>(Type::sub_minimum(sub_scales, k / kType.sub_block));
  }
  return scale * static_cast<float>(level) + minimum;
}

[[noreturn]] void refuse_scale(const GgufType& type) {
  fail("a block of the ", type.name, " weight has a scale that is not finite, so its file is damaged");
}

CATLASS_INLINE void copy_half(const GgufType& type, const uint8_t* from, uint8_t* to) {
  if ((half_at(from) & 0x7c00) == 0x7c00) refuse_scale(type);
  std::memcpy(to, from, 2);
}

template <class Type>
CATLASS_INLINE void write_header(const uint8_t* block, int column, uint8_t* out) {
  using Panel = GgufPanel<Type>;
  constexpr const GgufType& kType = Type::kType;
  if constexpr (kType.has_e8m0_scale) {
    if (block[0] - kExponentBias > INT8_MAX) refuse_scale(kType);
    out[column] = static_cast<uint8_t>(block[0] - kExponentBias);
  } else {
    copy_half(kType, block + kType.scale_at, out + 2 * column);
  }
  if constexpr (kType.has_minimum())
    copy_half(kType, block + kType.minimum_at, out + Panel::kMinimumsAt + 2 * column);
  for (int i = 0; i < kType.sub_scale_bytes(); ++i)
    out[Panel::kSubScalesAt + i * kLanes + column] = block[kType.sub_scales_at + i];
}

template <class Type>
void write(const uint8_t* block, int64_t blocks, int column, uint8_t* out) {
  using Panel = GgufPanel<Type>;
  for (; blocks > 0; --blocks, block += Type::kType.bytes, out += Panel::kBytes) {
    write_header<Type>(block, column, out);
#pragma GCC unroll 8
    for (int group = 0; group < Panel::kGroups; ++group) {
      uint32_t steps[kBlockSteps];
#pragma GCC unroll 8
      for (int step = 0; step < kBlockSteps; ++step)
        steps[step] = four_codes<Type>(block, group * kSubBlock + 4 * step);
      Panel::Codes::write_steps(steps, out + Panel::kCodesAt + group * Panel::kGroupBytes + 4 * column);
    }
  }
}

template <class Type>
WeightFormat format_of(int index) {
  constexpr GgufType kType = Type::kType;
  static const GgufLayout layout = {kType, index, value<Type>, write<Type>};
  return {.name = kType.name,
          .code_type = kType.tensor_type,
          .bits = kType.bits(),
          .has_e8m0_scales = kType.has_e8m0_scale,
          .level = kType.has_e8m0_scale ? Mxfp4::level : nullptr,
          .gguf = &layout};
}

template <class... Tiled, class... Plain>
std::vector<WeightFormat> formats_of(GgufTypeList<Tiled...>, GgufTypeList<Plain...>) {
  int index = 0;
  return {format_of<Tiled>(index++)..., format_of<Plain>(GgufLayout::kPlain)...};
}

}  // namespace

std::span<const WeightFormat> gguf_formats() {
  static const std::vector<WeightFormat> formats = formats_of(TiledGgufTypes(), PlainGgufTypes());
  return formats;
}

}  // namespace catlass
