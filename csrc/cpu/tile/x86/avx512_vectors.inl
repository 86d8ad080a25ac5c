// The vector layer on AVX-512, but for its integer products.

// Without __m512's may_alias attribute, arrays of these stay in registers.
using Vec = float __attribute__((vector_size(64)));
using Ints = long long __attribute__((vector_size(64)));
using IntVec = Ints;  // one register is a whole vector

struct WideShapes {
  static constexpr int kInt8Rows = 6;
  static constexpr int int8_panels(int rows) { return rows <= 3 ? 1 : 2; }
  static constexpr int kRowStreams = 2;  // an Intel core reads two streams faster than one
  static constexpr int kDecodeRows = 6, kMostDecodedRows = 12;
  static constexpr int kDecodePanels = 4;
  static constexpr int kNarrowPanels = 4;
  static constexpr int kDenseRows = 6;
  static constexpr int dense_panels(int) { return 4; }
  static constexpr int kExactRows = 6;
  static constexpr int kAttentionRows = 4, kAttentionPanels = 4, kExpsTogether = 4;
  static constexpr int kProbeChains = 12;
};

template <auto function, class... Vectors>
CATLASS_INLINE IntVec each(Vectors... x) {
  return function(x...);
}
CATLASS_INLINE IntVec repeat(Ints x) { return x; }
CATLASS_INLINE Vec to_floats(IntVec x) { return _mm512_cvtepi32_ps(x); }
CATLASS_INLINE IntVec load_ints(const uint8_t* from) { return _mm512_loadu_si512(from); }
CATLASS_INLINE Ints splat_word(const void* from) {
  int32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return _mm512_set1_epi32(word);
}
CATLASS_INLINE Ints nibbles(Ints bytes, bool high) {
  return (high ? Ints(_mm512_srli_epi32(bytes, 4)) : bytes) & _mm512_set1_epi8(15);
}
CATLASS_INLINE Ints byte_table(const int8_t (&table)[16]) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
}
CATLASS_INLINE Ints shuffle_bytes(Ints table, Ints positions) {
  return _mm512_shuffle_epi8(table, positions);
}
CATLASS_INLINE void add_ints(int32_t* to, Ints more) {
  _mm512_storeu_si512(to, _mm512_add_epi32(_mm512_loadu_si512(to), more));
}

CATLASS_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
CATLASS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
CATLASS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
CATLASS_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
CATLASS_INLINE Vec nearest(Vec x) {
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
CATLASS_INLINE Vec times_pow2(Vec x, Vec n) { return _mm512_scalef_ps(x, n); }
CATLASS_INLINE Vec zero_below(Vec value, Vec x, float limit) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, splat(limit), _CMP_NLT_UQ), value);
}
CATLASS_INLINE float sum_lanes(Vec x) { return _mm512_reduce_add_ps(x); }
CATLASS_INLINE float max_lanes(Vec x) { return _mm512_reduce_max_ps(x); }

CATLASS_INLINE __m256i load_halves(const uint16_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
CATLASS_INLINE void store_halves(uint16_t* to, __m256i codes) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), codes);
}

CATLASS_INLINE Vec load(const float* from) { return _mm512_loadu_ps(from); }
CATLASS_INLINE Vec load_fp16(const uint16_t* from) { return _mm512_cvtph_ps(load_halves(from)); }
CATLASS_INLINE Vec load_bf16(const uint16_t* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(from)), 16));
}
CATLASS_INLINE void store(float* to, Vec x) { _mm512_storeu_ps(to, x); }
CATLASS_INLINE void store_fp16(uint16_t* to, Vec x) {
  store_halves(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}
CATLASS_INLINE void store_bf16(uint16_t* to, Vec x) {
  const Ints bits = _mm512_castps_si512(x);
  const Ints odd = _mm512_srli_epi32(bits, 16) & _mm512_set1_epi32(1);
  const Ints rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
  const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
  store_halves(
      to, _mm512_cvtepi32_epi16(_mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), is_number, rounded, 16)));
}
CATLASS_INLINE void round_to_int8(int8_t* to, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x)));
}
// Adding 2^23 rounds, and leaves the code in the lowest byte.
CATLASS_INLINE void product_to_uint8(int8_t* to, Vec a, Vec b) {
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, _mm512_castps_si512(fma(a, b, splat(0x1p23f))));
}

CATLASS_INLINE void split_halves(uint16_t* to, Vec x) {
  const Ints order = _mm512_set_epi16(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1, 30, 28, 26,
                                      24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi16(order, _mm512_castps_si512(x)));
}

// Stores the 16 columns of `rows` one after another.
CATLASS_INLINE void transpose(const Vec (&rows)[16], float* to) {
  // quads[i + j] holds, in its 128-bit part q, column 4q + j of rows i to i + 3.
  Vec quads[16];
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += 4) {
    const Vec low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]),
              high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    const Vec low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
    quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
  }
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j) {
    const Vec top_even = _mm512_shuffle_f32x4(quads[j], quads[4 + j], 0x88);
    const Vec top_odd = _mm512_shuffle_f32x4(quads[j], quads[4 + j], 0xdd);
    const Vec bottom_even = _mm512_shuffle_f32x4(quads[8 + j], quads[12 + j], 0x88);
    const Vec bottom_odd = _mm512_shuffle_f32x4(quads[8 + j], quads[12 + j], 0xdd);
    store(to + 16 * j, _mm512_shuffle_f32x4(top_even, bottom_even, 0x88));
    store(to + 16 * (4 + j), _mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88));
    store(to + 16 * (8 + j), _mm512_shuffle_f32x4(top_even, bottom_even, 0xdd));
    store(to + 16 * (12 + j), _mm512_shuffle_f32x4(top_odd, bottom_odd, 0xdd));
  }
}

template <int Bits>
CATLASS_INLINE Vec decode(const uint8_t* codes, int field) {
  const Ints shifted = _mm512_srli_epi32(_mm512_loadu_si512(codes), field * Bits);
  if constexpr (Bits == 8) return _mm512_cvtepi32_ps(shifted & _mm512_set1_epi32(255));
  // The permutation reads only the low four bits, so it masks and converts at once.
  return _mm512_permutexvar_ps(shifted, _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
}

CATLASS_INLINE Vec decode_e2m1(const uint8_t* codes, int field) {
  return _mm512_permutexvar_ps(
      _mm512_srli_epi32(_mm512_loadu_si512(codes), field * 4),
      _mm512_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6));
}

CATLASS_INLINE __m128i load_bytes(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
CATLASS_INLINE Vec load_int8(const uint8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes(from)));
}
CATLASS_INLINE Vec load_e5m2(const uint8_t* from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_bytes(from)), 8));
}
// As fp16 with a zero on top of the exponent, which keeps subnormals right.
CATLASS_INLINE Vec load_e4m3_over_256(const uint8_t* from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(from)), 7) &
                         _mm256_set1_epi16(~0x4000));
}

#include "cpu/tile/generic/paired_halves.inl"
