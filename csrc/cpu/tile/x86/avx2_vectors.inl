// The vector layer on AVX2 with FMA and F16C, but for its integer products. A vector is a pair of registers.

// Without __m256's may_alias attribute, arrays of these stay in registers.
using Floats = float __attribute__((vector_size(32)));
using Ints = long long __attribute__((vector_size(32)));

struct Vec {
  Floats low, high;
};

struct IntVec {
  Ints low, high;
};

struct PairShapes {
  static constexpr int int8_panels(int) { return 1; }
  static constexpr int kRowStreams = 1;
  static constexpr int kDecodeRows = 4, kMostDecodedRows = 4;
  static constexpr int kDecodePanels = 1;
  static constexpr int kNarrowPanels = 2;
  static constexpr int kDenseRows = 6;
  static constexpr int dense_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }
  static constexpr int kExactPanels = 1;
  static constexpr int kProbeChains = 5;
};

CATLASS_INLINE Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
CATLASS_INLINE Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
CATLASS_INLINE Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
CATLASS_INLINE Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }

CATLASS_INLINE Vec splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
CATLASS_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
CATLASS_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
CATLASS_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }
CATLASS_INLINE Vec nearest(Vec x) {
  constexpr int kMode = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(x.low, kMode), _mm256_round_ps(x.high, kMode)};
}
CATLASS_INLINE Floats pow2(Floats n) {
  return _mm256_castsi256_ps(
      _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23));
}
CATLASS_INLINE Vec times_pow2(Vec x, Vec n) { return {x.low * pow2(n.low), x.high * pow2(n.high)}; }
CATLASS_INLINE Vec zero_below(Vec value, Vec x, float limit) {
  const Floats limits = _mm256_set1_ps(limit);
  return {_mm256_and_ps(_mm256_cmp_ps(x.low, limits, _CMP_NLT_UQ), value.low),
          _mm256_and_ps(_mm256_cmp_ps(x.high, limits, _CMP_NLT_UQ), value.high)};
}

template <class Combine>
CATLASS_INLINE float reduce(Floats x, Combine combine) {
  __m128 four = combine(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  four = combine(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(combine(four, _mm_movehdup_ps(four)));
}
CATLASS_INLINE float sum_lanes(Vec x) {
  return reduce(x.low + x.high, [](__m128 a, __m128 b) { return _mm_add_ps(a, b); });
}
CATLASS_INLINE float max_lanes(Vec x) {
  return reduce(_mm256_max_ps(x.low, x.high), [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

CATLASS_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
CATLASS_INLINE Ints load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
CATLASS_INLINE void store_128(void* to, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(to), x); }

// Applies a function of registers to whole vectors.
template <auto function, class... Vectors>
CATLASS_INLINE IntVec each(Vectors... x) {
  return {function(x.low...), function(x.high...)};
}
CATLASS_INLINE IntVec repeat(Ints x) { return {x, x}; }
CATLASS_INLINE Vec to_floats(IntVec x) { return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
CATLASS_INLINE IntVec load_ints(const uint8_t* from) { return {load_256(from), load_256(from + 32)}; }
CATLASS_INLINE Ints splat_word(const void* from) {
  int32_t word;
  __builtin_memcpy(&word, from, sizeof word);
  return _mm256_set1_epi32(word);
}
CATLASS_INLINE IntVec nibbles(IntVec bytes, bool high) {
  const Ints mask = _mm256_set1_epi8(15);
  if (!high) return {bytes.low & mask, bytes.high & mask};
  return {_mm256_srli_epi32(bytes.low, 4) & mask, _mm256_srli_epi32(bytes.high, 4) & mask};
}
CATLASS_INLINE Ints byte_table(const int8_t (&table)[16]) {
  return _mm256_broadcastsi128_si256(load_128(table));
}
CATLASS_INLINE Ints shuffle_bytes(Ints table, Ints positions) {
  return _mm256_shuffle_epi8(table, positions);
}
CATLASS_INLINE void add_ints(int32_t* to, IntVec more) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_add_epi32(load_256(to), more.low));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 8), _mm256_add_epi32(load_256(to + 8), more.high));
}

CATLASS_INLINE Floats widen_bf16(const uint16_t* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
}
CATLASS_INLINE __m128i narrow_bf16(Floats x) {
  const Ints bits = _mm256_castps_si256(x);
  const Ints odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  const Ints rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const Ints codes = _mm256_blendv_epi8(_mm256_srli_epi32(rounded, 16), _mm256_set1_epi32(0x7fc0),
                                        _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
  return _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
}
CATLASS_INLINE __m128i round_to_int16(Floats x) {
  const Ints whole = _mm256_cvtps_epi32(x);
  return _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
}

CATLASS_INLINE Vec load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
CATLASS_INLINE Vec load_fp16(const uint16_t* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
CATLASS_INLINE Vec load_bf16(const uint16_t* from) { return {widen_bf16(from), widen_bf16(from + 8)}; }
CATLASS_INLINE void store(float* to, Vec x) {
  _mm256_storeu_ps(to, x.low);
  _mm256_storeu_ps(to + 8, x.high);
}
CATLASS_INLINE void store_fp16(uint16_t* to, Vec x) {
  store_128(to, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
  store_128(to + 8, _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}
CATLASS_INLINE void store_bf16(uint16_t* to, Vec x) {
  store_128(to, narrow_bf16(x.low));
  store_128(to + 8, narrow_bf16(x.high));
}
CATLASS_INLINE void round_to_int8(int8_t* to, Vec x) {
  store_128(to, _mm_packs_epi16(round_to_int16(x.low), round_to_int16(x.high)));
}
CATLASS_INLINE void product_to_uint8(int8_t* to, Vec a, Vec b) {
  const Vec x = a * b;
  store_128(to, _mm_packus_epi16(round_to_int16(x.low), round_to_int16(x.high)));
}

// Each register holds 8 elements of row j and 8 of row j + 8, so no step crosses its 128-bit halves.
CATLASS_INLINE void transpose_halves(const uint16_t* const (&rows)[kLanes], int64_t first, uint16_t* to) {
  for (const int64_t end = first + 2 * kLanes; first < end; first += 8, to += 8 * kLanes) {
    Ints twos[8], fours[8];
#pragma GCC unroll 4
    for (int j = 0; j < 8; j += 2) {
      const Ints a = _mm256_set_m128i(load_128(rows[j + 8] + first), load_128(rows[j] + first));
      const Ints b = _mm256_set_m128i(load_128(rows[j + 9] + first), load_128(rows[j + 1] + first));
      twos[j] = _mm256_unpacklo_epi16(a, b);
      twos[j + 1] = _mm256_unpackhi_epi16(a, b);
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      const int from = j / 2 * 4 + j % 2;
      fours[2 * j] = _mm256_unpacklo_epi32(twos[from], twos[from + 2]);
      fours[2 * j + 1] = _mm256_unpackhi_epi32(twos[from], twos[from + 2]);
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) {
      __m256i* columns = reinterpret_cast<__m256i*>(to) + 2 * j;
      _mm256_storeu_si256(columns, _mm256_unpacklo_epi64(fours[j], fours[j + 4]));
      _mm256_storeu_si256(columns + 1, _mm256_unpackhi_epi64(fours[j], fours[j + 4]));
    }
  }
}

// Stores the 8 columns of one half of rows[0..7], 16 floats apart.
template <Floats Vec::* Half>
CATLASS_INLINE void transpose_8x8(const Vec* rows, float* to) {
  Floats quads[8];
#pragma GCC unroll 2
  for (int i = 0; i < 8; i += 4) {
    const Floats a = rows[i].*Half, b = rows[i + 1].*Half, c = rows[i + 2].*Half, d = rows[i + 3].*Half;
    quads[i] = _mm256_shuffle_ps(_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d), 0x44);
    quads[i + 1] = _mm256_shuffle_ps(_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d), 0xee);
    quads[i + 2] = _mm256_shuffle_ps(_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d), 0x44);
    quads[i + 3] = _mm256_shuffle_ps(_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d), 0xee);
  }
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j) {
    _mm256_storeu_ps(to + 16 * j, _mm256_permute2f128_ps(quads[j], quads[4 + j], 0x20));
    _mm256_storeu_ps(to + 16 * (4 + j), _mm256_permute2f128_ps(quads[j], quads[4 + j], 0x31));
  }
}

CATLASS_INLINE void transpose(const Vec (&rows)[16], float* to) {
  transpose_8x8<&Vec::low>(rows, to);
  transpose_8x8<&Vec::high>(rows, to + 128);
  transpose_8x8<&Vec::low>(rows + 8, to + 8);
  transpose_8x8<&Vec::high>(rows + 8, to + 136);
}

template <int Bits>
CATLASS_INLINE Vec decode(const uint8_t* codes, int field) {
  const Ints mask = _mm256_set1_epi32((1 << Bits) - 1);
  return {_mm256_cvtepi32_ps(_mm256_srli_epi32(load_256(codes), field * Bits) & mask),
          _mm256_cvtepi32_ps(_mm256_srli_epi32(load_256(codes + 32), field * Bits) & mask)};
}

// The permutation reads the three bits of the magnitude.
CATLASS_INLINE Floats decode_e2m1_half(Ints words, int field) {
  const Floats magnitude = _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6),
                                                    _mm256_srli_epi32(words, field * 4));
  return _mm256_or_ps(magnitude, _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32(words, 28 - field * 4)),
                                               _mm256_set1_ps(-0.0f)));
}
CATLASS_INLINE Vec decode_e2m1(const uint8_t* codes, int field) {
  return {decode_e2m1_half(load_256(codes), field), decode_e2m1_half(load_256(codes + 32), field)};
}

CATLASS_INLINE Vec widen_fp16(Ints codes) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(codes)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(codes, 1))};
}
CATLASS_INLINE Vec load_int8(const uint8_t* from) {
  const __m128i bytes = load_128(from);
  return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)),
          _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)))};
}
CATLASS_INLINE Vec load_e5m2(const uint8_t* from) {
  return widen_fp16(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(from)), 8));
}
// As fp16 with a zero on top of the exponent, which keeps subnormals right.
CATLASS_INLINE Vec load_e4m3_over_256(const uint8_t* from) {
  return widen_fp16(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7) & _mm256_set1_epi16(~0x4000));
}
