// Codes of e4m3, with float scales or, as MX, with a power of two for each block. Every tile that reads fp8
// decodes it through this file, those of the general products too.
#pragma once

#include "core/narrow.h"
#include "formats/format.h"

namespace catlass {

struct Fp8 {
  // A vector is four rows of 16 columns, since a CPU widens neighbouring bytes fastest.
  static void write(const uint32_t* words, uint8_t* vector) {
    for (int i = 0; i < 64; ++i) vector[i] = static_cast<uint8_t>(words[i % 16] >> (i / 16 * 8));
  }
  static void read(const uint8_t* vectors, int column, uint8_t* codes) {
    for (int k = 0; k < 16; ++k) codes[k] = vectors[16 * k + column];
  }
  static constexpr PanelLayout kLayout = {8, write, read};

  static float level(int code) { return widen_narrow(code, DType::kFloat8E4M3); }
  CATLASS_INLINE static bool is_nan(uint8_t code) { return (code & 0x7f) == 0x7f; }
  static bool holds_nan(const uint8_t* codes, int64_t count) {
    bool found = false;
    for (int64_t i = 0; i < count; ++i) found |= is_nan(codes[i]);
    return found;
  }
  static constexpr WeightFormat kFormat = {"fp8", DType::kFloat8E4M3, 8, false, level, &kLayout, holds_nan};

  // Reads a code as fp16, which is fastest, but gives its value over 256 and takes a NaN for a number.
  struct Decoding {
    static constexpr int kBits = 8;
    static constexpr bool kIsInteger = false;
    static constexpr float kLevelFactor = 256;

    template <class V>
    CATLASS_INLINE static auto levels(const uint8_t* vector, int i) {
      return V::e4m3_over_256(vector + 16 * i);
    }
  };
};

struct Mxfp8 : Fp8 {
  static constexpr WeightFormat kFormat = {"mxfp8", DType::kFloat8E4M3, 8, true, level, &kLayout, holds_nan};
};

// Only the general products take e5m2, so it has a Decoding but no format.
struct E5m2Decoding {
  static constexpr int kBits = 8;
  static constexpr float kLevelFactor = 1;

  template <class V>
  CATLASS_INLINE static auto levels(const uint8_t* vector, int i) {
    return V::e5m2(vector + 16 * i);
  }
};

}  // namespace catlass
