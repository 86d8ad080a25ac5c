// The vector layer on AVX-512 with VNNI.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/avx512_intrinsics.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx512_vectors.inl"

struct Shapes : WideShapes {
  static constexpr int kExactPanels = 4;
};

// vpdpbusd sums in 32 bits, so nothing saturates at either width.
template <int Bits>
struct Dot {
  using Weights = Ints;
  using Sum = Ints;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const Ints bytes = _mm512_loadu_si512(codes);
    return Bits == 8 ? bytes : nibbles(bytes, high_nibbles);
  }
  CATLASS_INLINE static Ints activations(const void* four) { return splat_word(four); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    // With the intrinsic, GCC 12 copies the sum to another register around each use.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(four));
    return sum;
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group& group) {
    return add(_mm512_set1_epi32(group.start[Bits / 8]), weights, four);
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return _mm512_cvtepi32_ps(sum); }
};

struct ExactDot : Dot<8> {
  static constexpr int kWords = 1, kSteps = 0;

  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, sum); }
};

using NibbleDot = ExactDot;

struct Register {
  static constexpr int kBytes = 64;
  static constexpr bool kShortSums = false;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(Dot<8>::add(Ints(sum), Ints(codes), Ints(four)));
  }
  CATLASS_INLINE static Words pick(Words table, Words places) {
    return Words(_mm512_shuffle_epi8(Ints(table), Ints(places)));
  }
};

#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx512VnniTiles = kTiles;

}  // namespace catlass::cpu
