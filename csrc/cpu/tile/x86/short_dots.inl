// The integer products of the vector layer without VNNI, on registers of either width. They go through 16
// bits. The including file defines these functions of registers:
//   multiply_bytes, multiply_shorts   vpmaddubsw and vpmaddwd
//   add_16, add_32                    additions that the compiler cannot regroup
//   multiply_centred                  multiply_bytes for signed weights

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));

CATLASS_INLINE Ints add_pairs(Ints shorts) { return multiply_shorts(shorts, Ints(Halves{} + 1)); }

struct DotBase {
  using Weights = IntVec;
  using Sum = IntVec;

  CATLASS_INLINE static Ints activations(const void* four) { return splat_word(four); }
};

template <int Bits>
struct Dot;

// An int16 lane sums 16 products of a group: 16 * 15 * 127 = 30480, so it cannot overflow.
template <>
struct Dot<4> : DotBase {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    return nibbles(load_ints(codes), high_nibbles);
  }
  CATLASS_INLINE static Sum products(Weights weights, Ints four) {
    return each<multiply_bytes>(weights, repeat(four));
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return products(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return each<add_16>(sum, products(weights, four));
  }
  CATLASS_INLINE static Ints centre(Ints sum, Ints start) {
    return Ints(Words(add_pairs(sum)) + Words(start));
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group& group) {
    return to_floats(each<centre>(sum, repeat(splat_word(group.start))));
  }
};

// Unsigned 8-bit codes would saturate vpmaddubsw, so the weight is centred and its sign moved to the
// activation: a pair of products is then at most 2 * 128 * 127 = 32512, and is widened at once.
template <>
struct Dot<8> : DotBase {
  CATLASS_INLINE static Ints centre(Ints codes) { return Ints(Words(codes) ^ 0x80808080u); }
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) { return each<centre>(load_ints(codes)); }
  CATLASS_INLINE static Sum products(Weights weights, Ints four) {
    return each<add_pairs>(each<multiply_centred>(weights, repeat(four)));
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return products(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return each<add_32>(sum, products(weights, four));
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return to_floats(sum); }
};

// An int16 lane sums 16 products of a group: 16 * 12 * 127 = 24384, so it cannot overflow.
struct E2m1Dot : DotBase {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    return each<shuffle_bytes>(repeat(byte_table(Mxfp4::kDoubledLevels)),
                               Dot<4>::weights(codes, high_nibbles));
  }
  CATLASS_INLINE static Sum products(Weights weights, Ints four) {
    return each<multiply_centred>(weights, repeat(four));
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group&) {
    return products(weights, four);
  }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return each<add_16>(sum, products(weights, four));
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return to_floats(each<add_pairs>(sum)); }
};

// vpmaddubsw saturates on full bytes, and -128 has no negative, so both sides are widened to 16 bits.
struct ExactDot {
  static constexpr int kWords = 2, kSteps = 0;
  struct Weights {
    IntVec even, odd;
  };
  using Sum = IntVec;

  CATLASS_INLINE static Ints even_bytes(Ints codes) { return Ints(Halves(codes) & 255); }
  CATLASS_INLINE static Ints odd_bytes(Ints codes) { return Ints(Halves(codes) >> 8); }
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) {
    return {each<even_bytes>(load_ints(codes)), each<odd_bytes>(load_ints(codes))};
  }
  CATLASS_INLINE static Weights activations(const int32_t* words) {
    return {repeat(splat_word(words)), repeat(splat_word(words + 1))};
  }
  CATLASS_INLINE static Ints add_products(Ints sum, Ints a, Ints b) {
    return add_32(sum, multiply_shorts(a, b));
  }
  CATLASS_INLINE static Sum add(Sum sum, const Weights& weights, const Weights& four) {
    return each<add_products>(each<add_products>(sum, weights.even, four.even), weights.odd, four.odd);
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, sum); }
};

// An int16 lane sums 16 products in 8 steps: 16 * 15 * 128 = 30720, so it cannot overflow.
struct NibbleDot : Dot<4> {
  static constexpr int kWords = 1, kSteps = 8;

  // With an intrinsic, GCC 12 copies each sum to another register on every step.
  CATLASS_INLINE static Ints add_in_place(Ints sum, Ints more) {
    asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
  }
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) { return load_ints(codes); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return each<add_in_place>(sum, products(weights, four));
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, each<add_pairs>(sum)); }
};

struct Register {
  static constexpr int kBytes = sizeof(Ints);
  static constexpr bool kShortSums = true;
  static constexpr int kByteBias = 0;

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(add_16(Ints(sum), multiply_bytes(Ints(codes), Ints(four))));
  }
  CATLASS_INLINE static Words add_bytes(Words sum, Words bytes, Words four) {
    return Words(add_32(Ints(sum), add_pairs(multiply_centred(Ints(bytes), Ints(four)))));
  }
  CATLASS_INLINE static Words look_up(const int8_t (&table)[16], Words codes) {
    return Words(shuffle_bytes(byte_table(table), Ints(codes)));
  }
  CATLASS_INLINE static Words add_scaled(Words total, Words sum, Words pair) {
    return total + Words(multiply_shorts(Ints(sum), Ints(pair)));
  }
};
