// Codes of e4m3, with float scales or, as MX, with a power of two for each block.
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
  static bool holds_nan(const uint8_t* codes, int64_t count) {
    bool found = false;
    for (int64_t i = 0; i < count; ++i) found |= (codes[i] & 0x7f) == 0x7f;
    return found;
  }
  static constexpr WeightFormat kFormat = {"fp8", DType::kFloat8E4M3, 8, false, level, &kLayout, holds_nan};

  struct Decoding {
    static constexpr int kBits = 8;
    static constexpr bool kIsInteger = false;
    static constexpr float kLevelFactor = 256;

    template <class V>
    [[gnu::always_inline]] static auto levels(const uint8_t* vector, int i) {
      return V::e4m3_over_256(vector + 16 * i);
    }
  };
};

struct Mxfp8 : Fp8 {
  static constexpr WeightFormat kFormat = {"mxfp8", DType::kFloat8E4M3, 8, true, level, &kLayout, holds_nan};
};

}  // namespace catlass
