// Products with rotated weights of 2 to 6 bits, in place of those of generic/rotated.inl.
//
// Arm's dot products compete with all other vector instructions for the same pipes, so these tiles do as
// little else as they can. Their weights are signed, and each product takes its four activations from a lane
// of a register. A quarter is the four columns of a panel that one register holds.

constexpr int kQuarters = kPanelRegisters;
constexpr int kHalfSteps = kBlockSteps / 2;

// Calls use.operator()<0>() and so on, for instructions that need a constant.
template <int Count, class Use>
CATLASS_INLINE void unrolled(Use use) {
  if constexpr (Count > 1) unrolled<Count - 1>(use);
  use.template operator()<Count - 1>();
}

// Stops the compiler from moving loads up, which would make it spill the sums.
CATLASS_INLINE void keep_order() { asm volatile("" ::: "memory"); }

// Shifts a code's fields together, each right below the next. All but the last must end at the top of a byte.
template <int Bits, int Step, int Index = 1>
CATLASS_INLINE uint8x16_t join_fields(const uint8_t* quarter, uint8x16_t joined) {
  constexpr CodeField kLast = Rotated<Bits>::field(Step, Index - 1);
  if constexpr (kLast.code_bit + kLast.width < Bits) {
    static_assert(kLast.byte_bit + kLast.width == 8);
    constexpr CodeField kNext = Rotated<Bits>::field(Step, Index);
    // The insertion overwrites this register, and loading it again is cheaper than a copy.
    const uint8x16_t next = vld1q_u8(opaque(quarter) + kNext.word * kVectorBytes);
    return join_fields<Bits, Step, Index + 1>(quarter, vsriq_n_u8(next, joined, 8 - kNext.byte_bit));
  } else {
    const uint8x16_t lowered = joined >> int{kLast.byte_bit - kLast.code_bit};
    return kLast.byte_bit + kLast.width == 8 ? lowered : lowered & vdupq_n_u8((1 << Bits) - 1);
  }
}

// One step of a quarter of a packed block. Shifts of bytes save most of the masks that other CPUs need.
template <class Block, int Step>
CATLASS_INLINE int8x16_t step_codes(const uint8_t* quarter) {
  constexpr int kBits = Block::kCodes.bits;
  if constexpr (kBits < 4) {
    return int8x16_t(Block::codes(quarter, Step));
  } else {
    const uint8x16_t first = vld1q_u8(quarter + Rotated<kBits>::field(Step, 0).word * kVectorBytes);
    return int8x16_t(join_fields<kBits, Step>(quarter, first));
  }
}

template <class Block, int... Code>
constexpr int8x16_t sub_scale_table(std::integer_sequence<int, Code...>) {
  return int8x16_t{static_cast<int8_t>(Block::kCodes.sub_scale(Code))...};
}

// A quarter's sub-scales for block number `index`, each in the top byte of its word.
template <class Block>
CATLASS_INLINE int8x16_t raised_sub_scales(const uint8_t* quarter, int64_t index) {
  constexpr int8x16_t kTable = sub_scale_table<Block>(std::make_integer_sequence<int, 16>());
  const uint32x4_t eight = load_register<uint32x4_t>(quarter + (index >> 3) * kVectorBytes);
  // A shift of words reads only the lowest byte of each count.
  const int32x4_t shift = int32x4_t(vdupq_n_s8(static_cast<int8_t>(24 - 4 * (index & 7))));
  return vqtbl1q_s8(kTable, uint8x16_t(vshlq_u32(eight, shift)) & 15);
}

void signed_starts(const int8_t* codes, int64_t blocks, int bits, int32_t* out) {
  const int centre = RotatedCodes{bits}.centre();
  for (int64_t block = 0; block < blocks; ++block, codes += kSubBlock, out += 2)
    *out = -centre * vaddvq_s16(vpadalq_s8(vpaddlq_s8(vld1q_s8(codes)), vld1q_s8(codes + 16)));
}

// Writes, or adds to, four of a product's sums.
CATLASS_INLINE void store_quarter(const RotatedProduct& product, int row, int column, int32x4_t sums) {
  int32_t* c = product.c + row * kStrip + column;
  vst1q_s32(c, product.accumulate ? sums + vld1q_s32(c) : sums);
}

// A few rows multiply the packed codes, and scale each block's sums.
template <class Block>
struct PackedTile {
  static constexpr int panels(int) { return 1; }

  // One quarter of one block.
  template <int Rows>
  CATLASS_INLINE static void add_block(int32x4_t (&sums)[Rows], const uint8_t* quarter, const int8_t* a,
                                       int64_t lda) {
    unrolled<2>([&]<int Half>() __attribute__((always_inline)) {
      int8x16_t rows[Rows];
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) rows[r] = vld1q_s8(a + r * lda + 16 * Half);
      unrolled<kHalfSteps>([&]<int Lane>() __attribute__((always_inline)) {
        const int8x16_t codes = step_codes<Block, Half * kHalfSteps + Lane>(quarter);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r] = vdotq_laneq_s32(sums[r], codes, rows[r], Lane);
      });
    });
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const RotatedProduct& product, int panel) {
    const RotatedRun b = product.b;
    const int64_t lda = product.lda;
    const int8_t* a = product.a;
    const int32_t* starts = product.starts;
    const uint8_t* block = b.codes + panel * b.panel_bytes;
    const uint8_t* sub_scales = b.sub_scales + panel * b.panel_bytes;
    int32x4_t totals[Rows][kQuarters] = {};
    for (int64_t index = b.first_block; index < b.first_block + b.blocks; ++index) {
      CATLASS_UNROLL
      for (int line = 0; line < Block::kBytes; line += kVectorBytes)
        __builtin_prefetch(block + kPageBytes + line);
      CATLASS_UNROLL
      for (int q = 0; q < kQuarters; ++q) {
        int32x4_t sums[Rows];
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r] = vld1q_dup_s32(starts + r * (lda / 16));
        add_block(sums, block + q * Register::kBytes, a, lda);
        const int32x4_t factors =
            int32x4_t(raised_sub_scales<Block>(sub_scales + q * Register::kBytes, index)) >> 24;
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) totals[r][q] = vmlaq_s32(totals[r][q], sums[r], factors);
        keep_order();
      }
      block += Block::kBytes;
      a += kSubBlock;
      starts += 2;
    }
    CATLASS_UNROLL
    for (int i = 0; i < Rows * kQuarters; ++i)
      store_quarter(product, i / kQuarters, panel * kLanes + i % kQuarters * 4,
                    totals[i / kQuarters][i % kQuarters]);
  }
};

// For many rows, a weight is unpacked to signed bytes of level * sub-scale. Each eight k of a quarter take
// two registers, in the order that Dots::arrange gives them. Dots also has
//   Sums<Rows>   the sums of that many rows with a panel
//   add          adds the products of 16 k
//   quarter      reads four of a row's sums
template <class Block, class Dots>
void unpack_signed(const RotatedRun run, uint8_t* out) {
  constexpr uint8x16_t kTopBytes = {3, 3, 3, 3, 7, 7, 7, 7, 11, 11, 11, 11, 15, 15, 15, 15};
  const int8x16_t centre = vdupq_n_s8(Block::kCodes.centre());
  for (int panel = 0; panel < run.panels; ++panel) {
    const uint8_t* block = run.codes + panel * run.panel_bytes;
    const uint8_t* sub_scales = run.sub_scales + panel * run.panel_bytes;
    uint8_t* to = out + panel * run.blocks * kUnpackedBlockBytes;
    for (int64_t index = run.first_block; index < run.first_block + run.blocks; ++index) {
      __builtin_prefetch(block + kPageBytes / 2);
      for (int byte = 0; byte < kVectorBytes; byte += Register::kBytes) {
        const int8x16_t factors = vqtbl1q_s8(raised_sub_scales<Block>(sub_scales + byte, index), kTopBytes);
        unrolled<kHalfSteps>([&]<int Eight>() __attribute__((always_inline)) {
          const int8x16_t first = vmulq_s8(step_codes<Block, 2 * Eight>(block + byte) - centre, factors);
          const int8x16_t second = vmulq_s8(step_codes<Block, 2 * Eight + 1>(block + byte) - centre, factors);
          store_register(to + 2 * (Eight * kVectorBytes + byte), Dots::arrange(first, second));
        });
      }
      block += Block::kBytes;
      to += kSubBlock * kLanes;
    }
  }
}

// Reads what `unpack_signed` wrote for eight k of a quarter.
CATLASS_INLINE int8x16x2_t unpacked_eight(const uint8_t* weights, int eight, int quarter) {
  const int8_t* first =
      reinterpret_cast<const int8_t*>(weights) + 2 * (eight * kVectorBytes + quarter * Register::kBytes);
  return {{vld1q_s8(first), vld1q_s8(first + Register::kBytes)}};
}

template <class Dots>
struct UnpackedTile {
  static constexpr int panels(int) { return 1; }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const RotatedProduct& product, int panel) {
    const int64_t lda = product.lda;
    const uint8_t* weights = product.b.codes + panel * product.b.panel_bytes;
    const uint8_t* prefetch = product.prefetch ? product.prefetch : weights;
    typename Dots::template Sums<Rows> sums = {};
    const int8_t* end = product.a + product.b.blocks * kSubBlock;
    for (const int8_t* a = product.a; a != end; a += 16) {
      __builtin_prefetch(prefetch, 0, 2);
      int8x16_t rows[Rows];
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) rows[r] = vld1q_s8(a + r * lda);
      Dots::add(sums, weights, rows);
      weights += 16 * kLanes;
      prefetch += kVectorBytes / 2;
    }
    CATLASS_UNROLL
    for (int i = 0; i < Rows * kQuarters; ++i)
      store_quarter(product, i / kQuarters, panel * kLanes + i % kQuarters * 4,
                    Dots::quarter(sums, i / kQuarters, i % kQuarters));
  }
};

// Bytes with their offset of 128 still serve fp32 activations.
template <class Dots>
void unpack_for_dots(const RotatedRun& run, bool folds, uint8_t* out) {
  with_packed_block(run, [&]<class Block>(Block) {
    folds ? unpack_blocks<Block, true>(run, out) : unpack_signed<Block, Dots>(run, out);
  });
}

template <class Dots>
void signed_product(const RotatedProduct& product) {
  if (product.is_unpacked) return cover<UnpackedTile<Dots>, Shapes::kInt8Rows>(product, product.b.panels);
  with_packed_block(product.b, [&]<class Block>(Block) {
    cover<PackedTile<Block>, Shapes::kInt8Rows>(product, product.b.panels);
  });
}

template <class Dots>
constexpr Tiles with_signed_weights(Tiles tiles) {
  tiles.rotated.folds_sub_scales = false;
  tiles.rotated.starts = signed_starts;
  tiles.rotated.unpack = unpack_for_dots<Dots>;
  tiles.rotated.product = signed_product<Dots>;
  return tiles;
}
