// Number formats of 8 bits and fewer, and hf32. Always inlined, so that tiles may use them too.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace catlass {

// Elements that share one MX scale, and one coarse scale.
constexpr int kMxBlock = 32;
constexpr int kMxCoarseBlock = 512;
constexpr uint8_t kMxNan = 255;
constexpr uint8_t kMxOne = 127;

// A float with subnormals, in which the exponent's bias is half its range.
struct NarrowFormat {
  int exponent_bits;
  int mantissa_bits;
  int top_exponent;
  float largest;
};

[[gnu::always_inline]] constexpr NarrowFormat narrow_format(DType type) {
  if (type == DType::kFloat8E4M3) return {4, 3, 8, 448};
  if (type == DType::kFloat8E5M2) return {5, 2, 15, 57344};
  return {2, 1, 2, 6};
}

// From -127, which is subnormal, to 127.
[[gnu::always_inline]] constexpr float power_of_two(int exponent) {
  return __builtin_bit_cast(float, exponent > -127 ? (exponent + 127) << 23 : 1 << 22);
}

[[gnu::always_inline]] constexpr float widen_e8m0(uint8_t code) {
  return code == kMxNan ? __builtin_nanf("") : power_of_two(code - 127);
}

[[gnu::always_inline]] constexpr float widen_narrow(int code, DType type) {
  const NarrowFormat format = narrow_format(type);
  const int bits = format.exponent_bits + format.mantissa_bits, bias = (1 << (format.exponent_bits - 1)) - 1;
  const int magnitude = code & ((1 << bits) - 1), one = 1 << format.mantissa_bits;
  const int exponent = magnitude / one, mantissa = magnitude % one;
  float value = static_cast<float>(exponent ? one + mantissa : 2 * mantissa) *
                power_of_two(exponent - bias - format.mantissa_bits);
  if (value > format.largest) value = mantissa ? __builtin_nanf("") : __builtin_inff();
  return (code >> bits) & 1 ? -value : value;
}

// Saturates, and rounds to nearest with ties to even. A NaN becomes the code with every magnitude bit set.
// Free of branches, so that a loop over it vectorizes.
[[gnu::always_inline]] inline uint8_t narrow(float value, NarrowFormat format) {
  const int bits = format.exponent_bits + format.mantissa_bits, bias = (1 << (format.exponent_bits - 1)) - 1;
  const int dropped = 23 - format.mantissa_bits;
  const uint32_t all = __builtin_bit_cast(uint32_t, value), unclamped = all & 0x7fffffff;
  const uint32_t top = __builtin_bit_cast(uint32_t, format.largest), size = unclamped < top ? unclamped : top;
  const uint32_t normal = ((size + (1u << (dropped - 1)) - 1 + ((size >> dropped) & 1)) >> dropped) -
                          ((127 - bias) << format.mantissa_bits);
  // Adding this leaves a subnormal's code in the low bits, rounded by the hardware.
  const float shifter = power_of_two(dropped + 1 - bias);
  const uint32_t subnormal = __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, size) + shifter) & 0xff;
  const uint32_t is_small = 0u - (size < static_cast<uint32_t>(128 - bias) << 23);
  const uint32_t nan = (0u - (unclamped > 0x7f800000)) & ((1u << bits) - 1);
  return static_cast<uint8_t>((subnormal & is_small) | (normal & ~is_small) | nan | (all >> 31 << bits));
}

// In an int8 cache, a key or a value is its codes and then one byte for the scale of each block of them.
constexpr int kCacheBlock = 32;
constexpr uint32_t kLowestCacheScale = (127 - 22) << 23;

// The byte is an int8 that counts floats with three bits of mantissa, from 2^-22 on. The last is NaN.
[[gnu::always_inline]] constexpr float widen_cache_scale(uint8_t byte) {
  const uint32_t count = byte ^ 128;
  return count == 255 ? __builtin_nanf("") : __builtin_bit_cast(float, kLowestCacheScale + (count << 20));
}

// Rounds up, so that no code is clipped.
[[gnu::always_inline]] constexpr uint8_t narrow_cache_scale(float scale) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, scale) & 0x7fffffff;
  const uint32_t count = bits < kLowestCacheScale ? 0 : (bits - kLowestCacheScale + 0xfffff) >> 20;
  return static_cast<uint8_t>((count < 255 ? count : 255) ^ 128);
}

// In attention with integer products, the weights of a block of keys become codes from 0 to twice this.
constexpr int kMiddleWeight = 127;

enum class Hf32 { kOff, kEven, kAway };

// Shortens the mantissa to 10 bits.
[[gnu::always_inline]] inline float round_hf32(float value, Hf32 ties) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t half = ties == Hf32::kAway ? 0x1000 : 0xfff + ((bits >> 13) & 1);
  return value != value ? value : __builtin_bit_cast(float, (bits + half) & ~0x1fffu);
}

}  // namespace catlass
