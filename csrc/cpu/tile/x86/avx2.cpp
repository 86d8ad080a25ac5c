// The vector layer on AVX2, whose integer products go through 16 bits.
#include <immintrin.h>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx2_vectors.inl"

struct Shapes : PairShapes {
  static constexpr int kInt8Rows = 4;
  static constexpr int kExactRows = 4;
  static constexpr int kAttentionRows = 4, kAttentionPanels = 1, kExpsTogether = 2;
};

// Stops GCC from regrouping a chain of integer additions, which keeps every product alive and spills them.
CATLASS_INLINE Ints pinned(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}
CATLASS_INLINE Ints add_16(Ints sum, Ints more) { return pinned(_mm256_add_epi16(sum, more)); }
CATLASS_INLINE Ints add_32(Ints sum, Ints more) { return pinned(_mm256_add_epi32(sum, more)); }
CATLASS_INLINE Ints multiply_bytes(Ints codes, Ints four) { return _mm256_maddubs_epi16(codes, four); }
CATLASS_INLINE Ints multiply_shorts(Ints a, Ints b) { return _mm256_madd_epi16(a, b); }
CATLASS_INLINE Ints multiply_centred(Ints weights, Ints four) {
  return multiply_bytes(_mm256_abs_epi8(weights), _mm256_sign_epi8(four, weights));
}

#include "cpu/tile/x86/short_dots.inl"
// The vector layer ends here.
#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx2Tiles = kTiles;

}  // namespace catlass::cpu
