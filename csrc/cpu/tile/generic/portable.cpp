// The vector layer for any little-endian CPU, in the compiler's generic vectors.
#include "core/scalar.h"
#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Shorts = int16_t __attribute__((vector_size(64)));
using UnsignedShorts = uint16_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

struct Shapes {
  static constexpr int kInt8Rows = 2;
  static constexpr int int8_panels(int) { return 1; }
  static constexpr int kRowStreams = 1;
  static constexpr int kDecodeRows = 1, kMostDecodedRows = 2;
  static constexpr int kDecodePanels = 1;
  static constexpr int kNarrowPanels = 1;
  static constexpr int kDenseRows = 2;
  static constexpr int dense_panels(int) { return 1; }
  static constexpr int kExactRows = 2;
  static constexpr int kExactPanels = 1;
  static constexpr int kAttentionRows = 2, kAttentionPanels = 1, kExpsTogether = 1;
  static constexpr int kProbeChains = 2;
};

template <class T>
CATLASS_INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

CATLASS_INLINE Vec splat(float value) { return value - Vec{}; }
// Rounds twice: a fused operation would be emulated on CPUs without one.
CATLASS_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
CATLASS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
CATLASS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
// For magnitudes below 2^22.
CATLASS_INLINE Vec nearest(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
CATLASS_INLINE Vec times_pow2(Vec x, Vec n) { return x * Vec(Words(n + (0x1.8p23f + 127)) << 23); }
CATLASS_INLINE Vec zero_below(Vec value, Vec x, float limit) { return x < limit ? Vec{} : value; }

CATLASS_INLINE float sum_lanes(Vec x) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return x[0];
}
CATLASS_INLINE float max_lanes(Vec x) {
  float largest = x[0];
  for (int i = 1; i < kLanes; ++i) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

CATLASS_INLINE Vec load(const float* from) { return read<Vec>(from); }
CATLASS_INLINE Vec load_bf16(const uint16_t* from) {
  return Vec(__builtin_convertvector(read<Halves>(from), Words) << 16);
}
Vec load_fp16(const uint16_t* from) {
  Vec x = {};
  for (int i = 0; i < kLanes; ++i) x[i] = widen_fp16(read<uint16_t>(from + i));
  return x;
}
CATLASS_INLINE void store(float* to, Vec x) { __builtin_memcpy(to, &x, sizeof x); }

template <uint16_t (*Narrow)(float)>
void store_narrow(uint16_t* to, Vec x) {
  uint16_t codes[kLanes];
  for (int i = 0; i < kLanes; ++i) codes[i] = Narrow(x[i]);
  __builtin_memcpy(to, codes, sizeof codes);
}
CATLASS_INLINE void store_fp16(uint16_t* to, Vec x) { store_narrow<narrow_fp16>(to, x); }
CATLASS_INLINE void store_bf16(uint16_t* to, Vec x) { store_narrow<narrow_bf16>(to, x); }
CATLASS_INLINE void round_to_int8(int8_t* to, Vec x) {
  const Ints whole = __builtin_convertvector(nearest(x), Ints);
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(whole[i]);
}

void split_halves(uint16_t* to, Vec x) {
  const Halves low = __builtin_convertvector(Words(x), Halves),
               high = __builtin_convertvector(Words(x) >> 16, Halves);
  __builtin_memcpy(to, &low, sizeof low);
  __builtin_memcpy(to + kLanes, &high, sizeof high);
}

void transpose(const Vec (&rows)[kLanes], float* to) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < kLanes; ++j) to[j * kLanes + i] = rows[i][j];
  }
}

template <int Bits>
CATLASS_INLINE Vec decode(const uint8_t* codes, int field) {
  return __builtin_convertvector((read<Ints>(codes) >> (field * Bits)) & ((1 << Bits) - 1), Vec);
}

template <class Lane>
CATLASS_INLINE Vec each_lane(Lane lane) {
  Vec x = {};
  for (int i = 0; i < kLanes; ++i) x[i] = lane(i);
  return x;
}
Vec decode_e2m1(const uint8_t* codes, int field) {
  return each_lane(
      [=](int i) { return widen_narrow(codes[4 * i + field / 2] >> (field % 2 * 4), DType::kFloat4E2M1); });
}
Vec load_int8(const uint8_t* from) {
  return each_lane([=](int i) { return static_cast<int8_t>(from[i]); });
}
Vec load_e5m2(const uint8_t* from) {
  return each_lane([=](int i) { return widen_fp16(from[i] << 8); });
}
Vec load_e4m3_over_256(const uint8_t* from) {
  return each_lane([=](int i) { return widen_fp16((from[i] & 0x80) << 8 | (from[i] & 0x7f) << 7); });
}

CATLASS_INLINE Ints add_halves(Shorts pairs) {
  return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
}

// Multiplies in 16 bits, on centred weights: two products are at most 2 * 128 * 127 = 32512, and are widened
// at once.
template <int Bits>
struct Dot {
  struct Weights {
    Shorts even, odd;
  };
  using Sum = Ints;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    constexpr int16_t kMask = (1 << Bits) - 1, kMiddle = 1 << (Bits - 1);
    const Shorts bytes = read<Shorts>(codes) >> (Bits == 4 && high_nibbles ? 4 : 0);
    return {(bytes & kMask) - kMiddle, ((bytes >> 8) & kMask) - kMiddle};
  }
  CATLASS_INLINE static Weights activations(const int8_t* codes) {
    const Shorts bytes = Shorts(Ints{} + read<int32_t>(codes));
    return {Shorts(UnsignedShorts(bytes) << 8) >> 8, bytes >> 8};
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Weights four) {
    return sum + add_halves(weights.even * four.even + weights.odd * four.odd);
  }
  CATLASS_INLINE static Sum first(Weights weights, Weights four, const Int8Group&) {
    return add(Sum{}, weights, four);
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return __builtin_convertvector(sum, Vec); }
};

struct E2m1Dot : Dot<4> {
  // The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12.
  CATLASS_INLINE static Shorts doubled_levels(Shorts codes) {
    const Shorts magnitudes = codes & 7;
    const Shorts above_four = (magnitudes - 4) & ((3 - magnitudes) >> 15);
    const Shorts levels = magnitudes + above_four + ((magnitudes + 1) >> 3) * 2;
    const Shorts negates = -((codes >> 3) & 1);
    return (levels ^ negates) - negates;
  }
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const Shorts bytes = read<Shorts>(codes) >> (high_nibbles ? 4 : 0);
    return {doubled_levels(bytes), doubled_levels(bytes >> 8)};
  }
};

// One product fits 16 bits (255 * -128 = -32640), and is widened before it is added to another.
struct ExactDot {
  static constexpr int kWords = 2, kSteps = 0;
  using Weights = Dot<8>::Weights;
  using Sum = Words;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    const UnsignedShorts bytes = read<UnsignedShorts>(codes);
    return {Shorts(bytes & 255), Shorts(bytes >> 8)};
  }
  CATLASS_INLINE static Weights activations(const int32_t* words) {
    return {Shorts(Ints{} + words[0]), Shorts(Ints{} + words[1])};
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Weights four) {
    return sum + Words(add_halves(weights.even * four.even) + add_halves(weights.odd * four.odd));
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) {
    sum += read<Words>(c);
    __builtin_memcpy(c, &sum, sizeof sum);
  }
};

using NibbleDot = ExactDot;

struct Register {
  static constexpr int kBytes = 64;
  static constexpr bool kShortSums = false;
  static constexpr int kByteBias = 0;

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(Dot<8>::add(Ints(sum), {Shorts(codes) & 255, Shorts(codes) >> 8}, signed_bytes(four)));
  }
  static Words add_bytes(Words sum, Words bytes, Words four) {
    return Words(Dot<8>::add(Ints(sum), signed_bytes(bytes), signed_bytes(four)));
  }
  static Words look_up(const int8_t (&table)[16], Words codes) {
    int8_t bytes[kBytes];
    __builtin_memcpy(bytes, &codes, kBytes);
    for (int8_t& byte : bytes) byte = table[byte];
    return read<Words>(bytes);
  }

 private:
  CATLASS_INLINE static Dot<8>::Weights signed_bytes(Words bytes) {
    return {Shorts(UnsignedShorts(bytes) << 8) >> 8, Shorts(bytes) >> 8};
  }
};

#include "cpu/tile/generic/paired_halves.inl"
// The vector layer ends here.
#include "cpu/tile/generic/all.inl"

}  // namespace

constinit const Tiles kPortableTiles = kTiles;

}  // namespace catlass::cpu
