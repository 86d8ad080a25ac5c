// The vector layer on AVX2 with AVX-VNNI.
#include <immintrin.h>

#include "cpu/tile/tiles.h"

// AVX-512 has the same instruction under another encoding, which lets a CPU without AVX-VNNI test this file.
#ifdef CATLASS_AVXVNNI_AS_EVEX
#define CATLASS_VPDPBUSD "%{evex%} vpdpbusd"
#else
#define CATLASS_VPDPBUSD "%{vex%} vpdpbusd"
#endif

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx2_vectors.inl"

// No register is needed for products, and twelve sums hide the instruction's latency.
struct Shapes : PairShapes {
  static constexpr int kInt8Rows = 6;
  static constexpr int kExactRows = 6;
  static constexpr int kAttentionRows = 6, kAttentionPanels = 1, kExpsTogether = 2;
};

CATLASS_INLINE Ints add_products(Ints sum, Ints codes, Ints four) {
  asm(CATLASS_VPDPBUSD " %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(four));
  return sum;
}

#include "cpu/tile/x86/vnni_dots.inl"
// The vector layer ends here.
#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvxVnniTiles = kTiles;

}  // namespace catlass::cpu
