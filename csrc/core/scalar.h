// One element at a time: conversions for packing, validation and the reference kernels.
#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"

namespace catlass {

inline float widen_fp16(uint16_t code) {
  const uint32_t sign = static_cast<uint32_t>(code & 0x8000) << 16;
  const uint32_t magnitude = code & 0x7fff;
  uint32_t bits = (magnitude << 13) + (112u << 23);
  if (magnitude >= 0x7c00) bits |= 0x7f800000;
  if (magnitude < 0x0400) bits = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return std::bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even.
inline uint16_t narrow_fp16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x477ff000) return sign | 0x7c00;
  // Adding 0.5 leaves a subnormal's code in the low bits, rounded by the hardware.
  if (magnitude < 0x38800000) {
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff);
  }
  return sign | ((magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

inline float widen_bf16(uint16_t code) { return std::bit_cast<float>(static_cast<uint32_t>(code) << 16); }

inline uint16_t narrow_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if (value != value) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline float read_float(const void* data, DType type, int64_t index) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return type == DType::kFloat16 ? widen_fp16(code) : widen_bf16(code);
}

inline void write_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = type == DType::kFloat16 ? narrow_fp16(value) : narrow_bf16(value);
  }
}

// For int32 and int64 data.
inline int64_t read_index(const void* data, DType type, int64_t index) {
  if (type == DType::kInt32) return static_cast<const int32_t*>(data)[index];
  return static_cast<const int64_t*>(data)[index];
}

}  // namespace catlass
