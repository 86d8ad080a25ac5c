// The vector layer on AVX2, whose integer products go through 16 bits.
#include <immintrin.h>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/x86/avx2_vectors.inl"

struct Shapes : PairShapes {
  static constexpr int kInt8Rows = 4;
  static constexpr int kExactRows = 4;
};

// Stops GCC from regrouping a chain of integer additions, which keeps every product alive and spills them.
CATLASS_INLINE Ints pinned(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}

struct DotBase {
  using Weights = IntPair;
  using Sum = IntPair;

  CATLASS_INLINE static Ints activations(const int8_t* codes) {
    int32_t four;
    __builtin_memcpy(&four, codes, sizeof four);
    return _mm256_set1_epi32(four);
  }
  CATLASS_INLINE static Ints add_pairs(Ints shorts) {
    return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
  }
};

template <int Bits>
struct Dot;

// An int16 lane sums 16 products of a group: 16 * 15 * 127 = 30480, so it cannot overflow.
template <>
struct Dot<4> : DotBase {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const Ints mask = _mm256_set1_epi8(15);
    const Ints low = load_256(codes), high = load_256(codes + 32);
    if (!high_nibbles) return {low & mask, high & mask};
    return {_mm256_srli_epi32(low, 4) & mask, _mm256_srli_epi32(high, 4) & mask};
  }
  CATLASS_INLINE static Sum products(Weights weights, Ints four) {
    return {_mm256_maddubs_epi16(weights.low, four), _mm256_maddubs_epi16(weights.high, four)};
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return products(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    const Sum more = products(weights, four);
    return {pinned(_mm256_add_epi16(sum.low, more.low)), pinned(_mm256_add_epi16(sum.high, more.high))};
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group& group) {
    const Ints start = _mm256_set1_epi32(group.start[0]);
    return {_mm256_cvtepi32_ps(_mm256_add_epi32(add_pairs(sum.low), start)),
            _mm256_cvtepi32_ps(_mm256_add_epi32(add_pairs(sum.high), start))};
  }
};

// Unsigned 8-bit codes would saturate vpmaddubsw. So the weight is centred and its sign moved to the
// activation: a pair of products is then at most 2 * 128 * 127 = 32512, and is widened at once.
template <>
struct Dot<8> : DotBase {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    const Ints middle = _mm256_set1_epi8(-128);
    return {load_256(codes) ^ middle, load_256(codes + 32) ^ middle};
  }
  CATLASS_INLINE static Ints products(Ints centred, Ints four) {
    return add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(four, centred)));
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return {products(weights.low, four), products(weights.high, four)};
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return {pinned(_mm256_add_epi32(sum.low, products(weights.low, four))),
            pinned(_mm256_add_epi32(sum.high, products(weights.high, four)))};
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) {
    return {_mm256_cvtepi32_ps(sum.low), _mm256_cvtepi32_ps(sum.high)};
  }
};

// vpmaddubsw saturates on full bytes, and -128 has no negative, so both sides are widened to 16 bits.
struct ExactDot {
  static constexpr int kWords = 2, kSteps = 0;
  struct Weights {
    IntPair even, odd;
  };
  using Sum = IntPair;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    const Ints low = load_256(codes), high = load_256(codes + 32), mask = _mm256_set1_epi16(255);
    return {{low & mask, high & mask}, {_mm256_srli_epi16(low, 8), _mm256_srli_epi16(high, 8)}};
  }
  CATLASS_INLINE static const int32_t* activations(const int32_t* words) { return words; }
  CATLASS_INLINE static Sum add_pair(Sum sum, IntPair weights, Ints pair) {
    return {pinned(_mm256_add_epi32(sum.low, _mm256_madd_epi16(weights.low, pair))),
            pinned(_mm256_add_epi32(sum.high, _mm256_madd_epi16(weights.high, pair)))};
  }
  CATLASS_INLINE static Sum add(Sum sum, const Weights& weights, const int32_t* words) {
    return add_pair(add_pair(sum, weights.even, _mm256_set1_epi32(words[0])), weights.odd,
                    _mm256_set1_epi32(words[1]));
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(c), _mm256_add_epi32(load_256(c), sum.low));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(c + 8), _mm256_add_epi32(load_256(c + 8), sum.high));
  }
};

// An int16 lane sums 16 products in 8 steps: 16 * 15 * 128 = 30720, so it cannot overflow.
struct NibbleDot : Dot<4> {
  static constexpr int kWords = 1, kSteps = 8;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    return {load_256(codes), load_256(codes + 32)};
  }
  CATLASS_INLINE static Ints activations(const int32_t* words) { return _mm256_set1_epi32(*words); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    // With the intrinsic, GCC 12 copies each sum to another register on every step.
    const Sum more = products(weights, four);
    asm("vpaddw %1, %0, %0" : "+x"(sum.low) : "x"(more.low));
    asm("vpaddw %1, %0, %0" : "+x"(sum.high) : "x"(more.high));
    return sum;
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) {
    ExactDot::add_to(c, {add_pairs(sum.low), add_pairs(sum.high)});
  }
};

struct Register {
  static constexpr int kBytes = 32;
  static constexpr bool kShortSums = true;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(pinned(_mm256_add_epi16(Ints(sum), _mm256_maddubs_epi16(Ints(codes), Ints(four)))));
  }
  CATLASS_INLINE static Words add_scaled(Words total, Words sum, Words pair) {
    return total + Words(_mm256_madd_epi16(Ints(sum), Ints(pair)));
  }
};

#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kAvx2Tiles = kTiles;

}  // namespace catlass::cpu
