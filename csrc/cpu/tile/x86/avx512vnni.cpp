// The vector layer on AVX-512 with VNNI.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/avx512_intrinsics.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx512_vectors.inl"

struct Shapes : WideShapes {
  static constexpr int kExactPanels = 4;
};

// With the intrinsic, GCC 12 copies the sum to another register around each use.
CATLASS_INLINE Ints add_products(Ints sum, Ints codes, Ints four) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(four));
  return sum;
}

#include "cpu/tile/x86/vnni_dots.inl"
// The vector layer ends here.
#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx512VnniTiles = kTiles;

}  // namespace catlass::cpu
