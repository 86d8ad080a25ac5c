// Unsigned integers, with a zero point that is the middle code unless the node gives one.
#pragma once

#include "formats/layouts.h"

namespace catlass {

template <class Layout>
struct IntegerDecoding {
  static constexpr int kBits = Layout::kLayout.bits;
  static constexpr bool kIsInteger = true;
  static constexpr float kLevelFactor = 1;

  template <class V>
  CATLASS_INLINE static auto levels(const uint8_t* vector, int i) {
    return V::template field<kBits>(vector, Layout::field(i));
  }
};

template <int Bits, class Layout>
struct IntegerFormat {
  static constexpr char kName[] = {'i', 'n', 't', '0' + Bits, 0};
  static constexpr WeightFormat kFormat = {kName, DType::kUint8, Bits, false, nullptr, &Layout::kLayout};
  using Decoding = IntegerDecoding<Layout>;
};

using Int2 = IntegerFormat<2, Nibbles>;  // packed in 4 bits, since no tile reads 2
using Int4 = IntegerFormat<4, Nibbles>;
using Int8 = IntegerFormat<8, Bytes>;

}  // namespace catlass
