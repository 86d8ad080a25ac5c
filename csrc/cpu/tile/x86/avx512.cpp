// The vector layer on AVX-512 without VNNI.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/avx512_intrinsics.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx512_vectors.inl"

struct Shapes : WideShapes {
  static constexpr int kExactPanels = 2;
};

// With intrinsics, GCC regroups a chain of additions, which keeps every product alive and spills them.
CATLASS_INLINE Ints add_16(Ints sum, Ints more) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
}
CATLASS_INLINE Ints add_32(Ints sum, Ints more) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(more));
  return sum;
}
CATLASS_INLINE Ints multiply_bytes(Ints codes, Ints four) { return _mm512_maddubs_epi16(codes, four); }
CATLASS_INLINE Ints multiply_shorts(Ints a, Ints b) { return _mm512_madd_epi16(a, b); }
// AVX-512 has no vpsignb, so a mask moves each weight's sign to the activation.
CATLASS_INLINE Ints multiply_centred(Ints weights, Ints four) {
  const Ints with_signs = _mm512_mask_sub_epi8(four, _mm512_movepi8_mask(weights), Ints{}, four);
  return multiply_bytes(_mm512_abs_epi8(weights), with_signs);
}

#include "cpu/tile/x86/short_dots.inl"
// The vector layer ends here.
#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx512Tiles = kTiles;

}  // namespace catlass::cpu
