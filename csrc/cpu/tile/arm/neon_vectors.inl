// The vector layer on NEON with the dot-product extension. A vector is four registers.

template <class Quarter>
struct Four {
  Quarter a, b, c, d;
};

using Vec = Four<float32x4_t>;
using Bytes = Four<uint8x16_t>;
using Sums = Four<int32x4_t>;

struct Shapes {
  static constexpr int kInt8Rows = 4;
  static constexpr int int8_panels(int) { return 1; }
  static constexpr int kRowStreams = 1;
  static constexpr int kDecodeRows = 3, kMostDecodedRows = 6;
  static constexpr int kDecodePanels = 1;
  static constexpr int kNarrowPanels = 2;
  static constexpr int kDenseRows = 6;
  static constexpr int dense_panels(int rows) { return rows <= 2 ? 2 : 1; }
  static constexpr int kExactRows = 4;
  static constexpr int kExactPanels = 1;
  static constexpr int kAttentionRows = 4, kAttentionPanels = 1, kExpsTogether = 1;
  static constexpr int kProbeChains = 5;
};

template <class Function, class... Quarter>
CATLASS_INLINE auto each(Function f, Four<Quarter>... x) -> Four<decltype(f(x.a...))> {
  return {f(x.a...), f(x.b...), f(x.c...), f(x.d...)};
}

// For intrinsics, whose addresses must not be taken.
#define CATLASS_EACH(function, ...) each([](auto... quarter) { return function(quarter...); }, __VA_ARGS__)

CATLASS_INLINE Vec operator+(Vec x, Vec y) { return CATLASS_EACH(vaddq_f32, x, y); }
CATLASS_INLINE Vec operator-(Vec x, Vec y) { return CATLASS_EACH(vsubq_f32, x, y); }
CATLASS_INLINE Vec operator*(Vec x, Vec y) { return CATLASS_EACH(vmulq_f32, x, y); }
CATLASS_INLINE Vec operator/(Vec x, Vec y) { return CATLASS_EACH(vdivq_f32, x, y); }

CATLASS_INLINE Vec splat(float value) {
  const float32x4_t quarter = vdupq_n_f32(value);
  return {quarter, quarter, quarter, quarter};
}
CATLASS_INLINE Vec fma(Vec x, Vec y, Vec z) { return CATLASS_EACH(vfmaq_f32, z, x, y); }
// The tiles count on getting the second operand for a NaN, which neither fmax nor fmaxnm gives.
CATLASS_INLINE Vec max(Vec x, Vec y) {
  return each([](auto p, auto q) { return vbslq_f32(vcgtq_f32(p, q), p, q); }, x, y);
}
CATLASS_INLINE Vec min(Vec x, Vec y) {
  return each([](auto p, auto q) { return vbslq_f32(vcltq_f32(p, q), p, q); }, x, y);
}
CATLASS_INLINE Vec nearest(Vec x) { return CATLASS_EACH(vrndnq_f32, x); }
CATLASS_INLINE Vec times_pow2(Vec x, Vec n) {
  return x * each([](auto q) { return vreinterpretq_f32_s32(vshlq_n_s32(vcvtnq_s32_f32(q) + 127, 23)); }, n);
}
CATLASS_INLINE Vec zero_below(Vec value, Vec x, float limit) {
  return each([](auto p, auto q, auto bound) { return vbslq_f32(vcltq_f32(q, bound), vdupq_n_f32(0), p); },
              value, x, splat(limit));
}
CATLASS_INLINE float sum_lanes(Vec x) { return vaddvq_f32((x.a + x.c) + (x.b + x.d)); }
CATLASS_INLINE float max_lanes(Vec x) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.a, x.b), vmaxq_f32(x.c, x.d)));
}

CATLASS_INLINE Vec load(const float* from) {
  return {vld1q_f32(from), vld1q_f32(from + 4), vld1q_f32(from + 8), vld1q_f32(from + 12)};
}
CATLASS_INLINE Bytes load_bytes(const uint8_t* from) {
  return {vld1q_u8(from), vld1q_u8(from + 16), vld1q_u8(from + 32), vld1q_u8(from + 48)};
}
CATLASS_INLINE Vec widen_halves(uint16x8_t low, uint16x8_t high) {
  const float16x8_t p = vreinterpretq_f16_u16(low), q = vreinterpretq_f16_u16(high);
  return {vcvt_f32_f16(vget_low_f16(p)), vcvt_high_f32_f16(p), vcvt_f32_f16(vget_low_f16(q)),
          vcvt_high_f32_f16(q)};
}
CATLASS_INLINE Vec load_fp16(const uint16_t* from) {
  return widen_halves(vld1q_u16(from), vld1q_u16(from + 8));
}
CATLASS_INLINE Vec load_bf16(const uint16_t* from) {
  const Four<uint16x4_t> codes = {vld1_u16(from), vld1_u16(from + 4), vld1_u16(from + 8),
                                  vld1_u16(from + 12)};
  return each([](auto q) { return vreinterpretq_f32_u32(vshll_n_u16(q, 16)); }, codes);
}

CATLASS_INLINE void store(float* to, Vec x) {
  vst1q_f32(to, x.a);
  vst1q_f32(to + 4, x.b);
  vst1q_f32(to + 8, x.c);
  vst1q_f32(to + 12, x.d);
}
CATLASS_INLINE void store_halves(uint16_t* to, Four<uint16x4_t> codes) {
  vst1q_u16(to, vcombine_u16(codes.a, codes.b));
  vst1q_u16(to + 8, vcombine_u16(codes.c, codes.d));
}
CATLASS_INLINE void store_fp16(uint16_t* to, Vec x) {
  store_halves(to, each([](auto q) { return vreinterpret_u16_f16(vcvt_f16_f32(q)); }, x));
}
CATLASS_INLINE uint16x4_t narrow_to_bf16(float32x4_t x) {
  const uint32x4_t bits = vreinterpretq_u32_f32(x), rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), rounded, vdupq_n_u32(0x7fc00000)), 16);
}
CATLASS_INLINE void store_bf16(uint16_t* to, Vec x) { store_halves(to, CATLASS_EACH(narrow_to_bf16, x)); }
CATLASS_INLINE void split_halves(uint16_t* to, Vec x) {
  const auto [a, b, c, d] = CATLASS_EACH(vreinterpretq_u16_f32, x);
  vst1q_u16(to, vuzp1q_u16(a, b));
  vst1q_u16(to + 8, vuzp1q_u16(c, d));
  vst1q_u16(to + 16, vuzp2q_u16(a, b));
  vst1q_u16(to + 24, vuzp2q_u16(c, d));
}
CATLASS_INLINE void round_to_int8(int8_t* to, Vec x) {
  const auto [a, b, c, d] = each([](auto q) { return vqmovn_s32(vcvtnq_s32_f32(q)); }, x);
  vst1q_s8(to, vcombine_s8(vqmovn_s16(vcombine_s16(a, b)), vqmovn_s16(vcombine_s16(c, d))));
}

// Stores the 4 columns of one quarter of rows[0..3], 16 floats apart.
template <float32x4_t Vec::* Quarter>
CATLASS_INLINE void transpose_4x4(const Vec* rows, float* to) {
  const float32x4x2_t even = vzipq_f32(rows[0].*Quarter, rows[2].*Quarter),
                      odd = vzipq_f32(rows[1].*Quarter, rows[3].*Quarter);
  vst1q_f32(to, vzip1q_f32(even.val[0], odd.val[0]));
  vst1q_f32(to + 16, vzip2q_f32(even.val[0], odd.val[0]));
  vst1q_f32(to + 32, vzip1q_f32(even.val[1], odd.val[1]));
  vst1q_f32(to + 48, vzip2q_f32(even.val[1], odd.val[1]));
}

CATLASS_INLINE void transpose(const Vec (&rows)[16], float* to) {
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += 4) {
    transpose_4x4<&Vec::a>(rows + i, to + i);
    transpose_4x4<&Vec::b>(rows + i, to + 64 + i);
    transpose_4x4<&Vec::c>(rows + i, to + 128 + i);
    transpose_4x4<&Vec::d>(rows + i, to + 192 + i);
  }
}

template <int Bits>
CATLASS_INLINE Four<uint32x4_t> fields(const uint8_t* codes, int field) {
  return each([field](auto q) { return (vreinterpretq_u32_u8(q) >> (field * Bits)) & ((1u << Bits) - 1); },
              load_bytes(codes));
}
template <int Bits>
CATLASS_INLINE Vec decode(const uint8_t* codes, int field) {
  return CATLASS_EACH(vcvtq_f32_u32, fields<Bits>(codes, field));
}
// The table holds twice each value, and is read into the top byte of each lane.
CATLASS_INLINE Vec decode_e2m1(const uint8_t* codes, int field) {
  const auto value = [](uint32x4_t code) {
    const int8x16_t doubled = vld1q_s8(Mxfp4::kDoubledLevels);
    return vcvtq_n_f32_s32(vreinterpretq_s32_s8(vqtbl1q_s8(doubled, vreinterpretq_u8_u32(code << 24))), 25);
  };
  return each(value, fields<4>(codes, field));
}

CATLASS_INLINE Vec load_int8(const uint8_t* from) {
  const int8x16_t bytes = vreinterpretq_s8_u8(vld1q_u8(from));
  const int16x8_t low = vmovl_s8(vget_low_s8(bytes)), high = vmovl_high_s8(bytes);
  const Sums whole = {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
                      vmovl_high_s16(high)};
  return CATLASS_EACH(vcvtq_f32_s32, whole);
}
CATLASS_INLINE Vec load_e5m2(const uint8_t* from) {
  return widen_halves(vshll_n_u8(vld1_u8(from), 8), vshll_n_u8(vld1_u8(from + 8), 8));
}
// As fp16 with a zero on top of the exponent, which keeps subnormals right.
CATLASS_INLINE Vec load_e4m3_over_256(const uint8_t* from) {
  const auto half = [](const uint8_t* codes) {
    return vreinterpretq_u16_s16(vshll_n_s8(vreinterpret_s8_u8(vld1_u8(codes)), 7)) & 0xbfff;
  };
  return widen_halves(half(from), half(from + 8));
}

CATLASS_INLINE int8x16_t four_everywhere(const void* codes) {
  int32_t four;
  __builtin_memcpy(&four, codes, sizeof four);
  return vreinterpretq_s8_s32(vdupq_n_s32(four));
}

CATLASS_INLINE void add_sums(int32_t* c, Sums sums) {
  vst1q_s32(c, vaddq_s32(vld1q_s32(c), sums.a));
  vst1q_s32(c + 4, vaddq_s32(vld1q_s32(c + 4), sums.b));
  vst1q_s32(c + 8, vaddq_s32(vld1q_s32(c + 8), sums.c));
  vst1q_s32(c + 12, vaddq_s32(vld1q_s32(c + 12), sums.d));
}

// sdot takes signed bytes. Nibbles fit as they are, and 8-bit codes are centred.
template <int Bits>
struct Dot {
  using Weights = Four<int8x16_t>;
  using Sum = Sums;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const auto code = [=](uint8x16_t q) {
      return vreinterpretq_s8_u8(Bits == 8 ? q ^ 128 : high_nibbles ? q >> 4 : q & 15);
    };
    return each(code, load_bytes(codes));
  }
  CATLASS_INLINE static int8x16_t activations(const void* codes) { return four_everywhere(codes); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, int8x16_t four) {
    return each([four](auto partial, auto codes) { return vdotq_s32(partial, codes, four); }, sum, weights);
  }
  CATLASS_INLINE static int32_t start(const Int8Group& group) { return Bits == 8 ? 0 : group.start[0]; }
  CATLASS_INLINE static Sum first(Weights weights, int8x16_t four, const Int8Group& group) {
    const int32x4_t quarter = vdupq_n_s32(start(group));
    return add({quarter, quarter, quarter, quarter}, weights, four);
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return CATLASS_EACH(vcvtq_f32_s32, sum); }
};

struct E2m1Dot : Dot<8> {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const auto doubled = [](int8x16_t q) {
      return vqtbl1q_s8(vld1q_s8(Mxfp4::kDoubledLevels), vreinterpretq_u8_s8(q));
    };
    return each(doubled, Dot<4>::weights(codes, high_nibbles));
  }
};

struct NibbleDot : Dot<4> {
  static constexpr int kWords = 1, kSteps = 0;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    return CATLASS_EACH(vreinterpretq_s8_u8, load_bytes(codes));
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_sums(c, sum); }
};

struct Register {
  static constexpr int kBytes = 16;
  static constexpr bool kShortSums = false;
  static constexpr int kByteBias = 0;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    // The codes are below 128, so they read the same as signed bytes.
    return Words(vdotq_s32(int32x4_t(sum), int8x16_t(codes), int8x16_t(four)));
  }
  CATLASS_INLINE static Words add_bytes(Words sum, Words bytes, Words four) { return add(sum, bytes, four); }
  CATLASS_INLINE static Words look_up(const int8_t (&table)[16], Words codes) {
    return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(codes)));
  }
};

#include "cpu/tile/generic/paired_halves.inl"
