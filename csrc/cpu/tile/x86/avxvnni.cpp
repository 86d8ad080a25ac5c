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
};

// vpdpbusd sums in 32 bits, so nothing saturates at either width.
template <int Bits>
struct Dot {
  using Weights = IntPair;
  using Sum = IntPair;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const Ints low = load_256(codes), high = load_256(codes + 32), mask = _mm256_set1_epi8(15);
    if constexpr (Bits == 8) return {low, high};
    if (!high_nibbles) return {low & mask, high & mask};
    return {_mm256_srli_epi32(low, 4) & mask, _mm256_srli_epi32(high, 4) & mask};
  }
  CATLASS_INLINE static Ints activations(const int8_t* codes) {
    int32_t four;
    __builtin_memcpy(&four, codes, sizeof four);
    return _mm256_set1_epi32(four);
  }
  CATLASS_INLINE static Ints add_half(Ints sum, Ints weights, Ints four) {
    asm(CATLASS_VPDPBUSD " %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(four));
    return sum;
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return {add_half(sum.low, weights.low, four), add_half(sum.high, weights.high, four)};
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group& group) {
    const Ints start = _mm256_set1_epi32(group.start[Bits / 8]);
    return add({start, start}, weights, four);
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) {
    return {_mm256_cvtepi32_ps(sum.low), _mm256_cvtepi32_ps(sum.high)};
  }
};

struct ExactDot : Dot<8> {
  static constexpr int kWords = 1, kSteps = 0;

  CATLASS_INLINE static Ints activations(const int32_t* words) { return _mm256_set1_epi32(*words); }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(c), _mm256_add_epi32(load_256(c), sum.low));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(c + 8), _mm256_add_epi32(load_256(c + 8), sum.high));
  }
};

using NibbleDot = ExactDot;

struct Register {
  static constexpr int kBytes = 32;
  static constexpr bool kShortSums = false;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(Dot<8>::add_half(Ints(sum), Ints(codes), Ints(four)));
  }
  CATLASS_INLINE static Words pick(Words table, Words places) {
    return Words(_mm256_shuffle_epi8(Ints(table), Ints(places)));
  }
};

#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvxVnniTiles = kTiles;

}  // namespace catlass::cpu
