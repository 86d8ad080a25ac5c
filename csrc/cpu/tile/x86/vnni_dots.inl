// The integer products of the vector layer with VNNI, on registers of either width. The including file
// defines add_products, which is vpdpbusd. The sums have 32 bits, so nothing saturates.

template <int Bits>
struct Dot {
  using Weights = IntVec;
  using Sum = IntVec;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    return Bits == 8 ? load_ints(codes) : nibbles(load_ints(codes), high_nibbles);
  }
  CATLASS_INLINE static Ints activations(const void* four) { return splat_word(four); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, Ints four) {
    return each<add_products>(sum, weights, repeat(four));
  }
  // The signs change sides: the vector's codes are signed, and the four are not.
  CATLASS_INLINE static Sum add_unsigned(Sum sum, Weights weights, Ints four) {
    return each<add_products>(sum, repeat(four), weights);
  }
  CATLASS_INLINE static Sum first(Weights weights, Ints four, const Int8Group& group) {
    return add(repeat(splat_word(&group.start[Bits / 8])), weights, four);
  }
  CATLASS_INLINE static Vec total(Sum sum, const Int8Group&) { return to_floats(sum); }
};

// A table turns each nibble into an 8-bit code.
struct E2m1Dot : Dot<8> {
  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool high_nibbles) {
    const Ints table = byte_table(Mxfp4::kDoubledLevels) ^ static_cast<long long>(0x8080808080808080);
    return each<shuffle_bytes>(repeat(table), Dot<4>::weights(codes, high_nibbles));
  }
};

struct ExactDot : Dot<8> {
  static constexpr int kWords = 1, kSteps = 0;

  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) { add_ints(c, sum); }
};

using NibbleDot = ExactDot;

struct Register {
  static constexpr int kBytes = sizeof(Ints);
  static constexpr bool kShortSums = false;
  static constexpr int kByteBias = 128;
  using Words = uint32_t __attribute__((vector_size(kBytes)));

  CATLASS_INLINE static Words add(Words sum, Words codes, Words four) {
    return Words(add_products(Ints(sum), Ints(codes), Ints(four)));
  }
  CATLASS_INLINE static Words add_bytes(Words sum, Words bytes, Words four) { return add(sum, bytes, four); }
  CATLASS_INLINE static Words look_up(const int8_t (&table)[16], Words codes) {
    return Words(shuffle_bytes(byte_table(table), Ints(codes)));
  }
  CATLASS_INLINE static Words pick(Words table, Words positions) {
    return Words(shuffle_bytes(Ints(table), Ints(positions)));
  }
};
