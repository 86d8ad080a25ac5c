// The vector layer on AVX-512 without VNNI. Products go through 16 bits, within avx2.cpp's bounds.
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
CATLASS_INLINE Ints add_pairs(Ints shorts) { return _mm512_madd_epi16(shorts, _mm512_set1_epi16(1)); }

struct DotBase {
  using Sum = Ints;

  CATLASS_INLINE static Ints activations(const void* four) { return splat_word(four); }
};

template <int Bits>
struct Dot;

template <>
struct Dot<4> : DotBase {
  using Weights = Ints;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    return nibbles(_mm512_loadu_si512(codes), high_nibbles);
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return _mm512_maddubs_epi16(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return add_16(sum, _mm512_maddubs_epi16(weights, four));
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group& group) {
    return _mm512_cvtepi32_ps(_mm512_add_epi32(add_pairs(sum), _mm512_set1_epi32(group.start[0])));
  }
};

// AVX-512 has no vpsignb, so a mask moves the centred weight's sign to the activation.
template <>
struct Dot<8> : DotBase {
  struct Weights {
    Ints magnitudes;
    __mmask64 negative;
  };

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    const Ints centred = _mm512_loadu_si512(codes) ^ _mm512_set1_epi8(-128);
    return {_mm512_abs_epi8(centred), _mm512_movepi8_mask(centred)};
  }
  CATLASS_INLINE static Ints products(Weights weights, Ints four) {
    const Ints with_signs = _mm512_mask_sub_epi8(four, weights.negative, _mm512_setzero_si512(), four);
    return add_pairs(_mm512_maddubs_epi16(weights.magnitudes, with_signs));
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return products(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return add_32(sum, products(weights, four));
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return _mm512_cvtepi32_ps(sum); }
};

struct ExactDot {
  static constexpr int kWords = 2, kSteps = 0;
  struct Weights {
    Ints even, odd;
  };
  using Sum = Ints;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    const Ints bytes = _mm512_loadu_si512(codes);
    return {bytes & _mm512_set1_epi16(255), _mm512_srli_epi16(bytes, 8)};
  }
  CATLASS_INLINE static Weights activations(const int32_t* words) {
    return {splat_word(words), splat_word(words + 1)};
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Weights four) {
    return add_32(add_32(sum, _mm512_madd_epi16(weights.even, four.even)),
                  _mm512_madd_epi16(weights.odd, four.odd));
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, sum); }
};

struct NibbleDot : Dot<4> {
  static constexpr int kWords = 1, kSteps = 8;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) { return _mm512_loadu_si512(codes); }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, add_pairs(sum)); }
};

struct Register {
  static constexpr int kBytes = 64;
  static constexpr bool kShortSums = true;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(add_16(Ints(sum), _mm512_maddubs_epi16(Ints(codes), Ints(four))));
  }
  CATLASS_INLINE static Words add_scaled(Words total, Words sum, Words pair) {
    return total + Words(_mm512_madd_epi16(Ints(sum), Ints(pair)));
  }
};

#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx512Tiles = kTiles;

}  // namespace catlass::cpu
