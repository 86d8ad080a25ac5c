// Codes of e2m1, two to a byte, with a power of two for each block.
#pragma once

#include "core/narrow.h"
#include "formats/layouts.h"

namespace catlass {

struct Mxfp4 {
  static float level(int code) { return widen_narrow(code, DType::kFloat4E2M1); }
  static constexpr WeightFormat kFormat = {"mxfp4", DType::kUint8, 4, true, level, &Nibbles::kLayout};
  // Twice each level is an integer, so the int8 tiles can multiply these codes too.
  static constexpr int8_t kDoubledLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  struct Decoding {
    static constexpr int kBits = 4;
    static constexpr bool kIsInteger = false;
    static constexpr float kLevelFactor = 1;

    template <class V>
    CATLASS_INLINE static auto levels(const uint8_t* vector, int i) {
      return V::e2m1_field(vector, Nibbles::field(i));
    }
  };
};

}  // namespace catlass
