// The vector layer on NEON with the int8 matrix extension, which takes two rows in each instruction.
#include <arm_neon.h>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/arm/neon_vectors.inl"

struct ExactDot : NibbleDot {
  using Weights = Bytes;

  CATLASS_INLINE static Weights weights(const uint8_t* codes, bool) { return load_bytes(codes); }
  CATLASS_INLINE static Sum add(Sum sum, Weights weights, int8x16_t four) {
    return each([four](auto partial, auto codes) { return vusdotq_s32(partial, codes, four); }, sum, weights);
  }
};

#include "cpu/tile/generic/all.inl"
// The generic tiles end here.
#include "cpu/tile/arm/rotated.inl"

// smmla multiplies eight k of two rows by those of two columns. A register of sums holds [row][column].
struct MatrixDots {
  template <int Rows>
  using Sums = int32x4_t[(Rows + 1) / 2][2 * kQuarters];

  CATLASS_INLINE static int8x16x2_t arrange(int8x16_t first, int8x16_t second) {
    const int32x4x2_t columns = vzipq_s32(int32x4_t(first), int32x4_t(second));
    return {{int8x16_t(columns.val[0]), int8x16_t(columns.val[1])}};
  }

  template <int Rows>
  CATLASS_INLINE static void add(Sums<Rows>& sums, const uint8_t* weights, const int8x16_t (&rows)[Rows]) {
    constexpr int kPairs = (Rows + 1) / 2;
    CATLASS_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      int8x16_t pairs[kPairs];
      CATLASS_UNROLL
      for (int p = 0; p < kPairs; ++p)
        pairs[p] = int8x16_t(
            join_halves(int32x4_t(rows[2 * p]), int32x4_t(rows[smaller(2 * p + 1, Rows - 1)]), eight));
      CATLASS_UNROLL
      for (int i = 0; i < 2 * kQuarters; ++i) {
        const int8x16_t columns = unpacked_eight(weights, eight, i / 2).val[i % 2];
        CATLASS_UNROLL
        for (int p = 0; p < kPairs; ++p) add_products(sums[p][i], pairs[p], columns);
        if (i % 2) keep_order();
      }
    }
  }

  template <int Pairs>
  CATLASS_INLINE static int32x4_t quarter(const int32x4_t (&sums)[Pairs][2 * kQuarters], int row, int q) {
    return join_halves(sums[row / 2][2 * q], sums[row / 2][2 * q + 1], row % 2);
  }

  // With the intrinsic, GCC 12 copies some sums to other registers in each round.
  CATLASS_INLINE static void add_products(int32x4_t& sums, int8x16_t rows, int8x16_t columns) {
    asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
  }

  // The low halves of two registers, or with `half` = 1 the high ones.
  CATLASS_INLINE static int32x4_t join_halves(int32x4_t x, int32x4_t y, int half) {
    return int32x4_t(half ? vzip2q_s64(int64x2_t(x), int64x2_t(y)) : vzip1q_s64(int64x2_t(x), int64x2_t(y)));
  }
};

// Each register holds [column][row] for columns 0 and 1 of a quarter, or for 2 and 3.
struct PairSums {
  Sums front, back;

  CATLASS_INLINE Sums row(int index) const {
    return index ? CATLASS_EACH(vuzp2q_s32, front, back) : CATLASS_EACH(vuzp1q_s32, front, back);
  }
};

// smmla multiplies eight k of two columns by those of two rows. The sums are exact, so the bits are
// Int8Tile's.
template <int Bits, class D = Dot<Bits>>
struct MatrixTile {
  static constexpr int panels(int) { return 1; }

  template <int First, int Rows, int Pairs>
  CATLASS_INLINE static void add_half(PairSums (&sums)[Pairs], const Int8Group* a, const uint8_t* codes) {
    CATLASS_UNROLL
    for (int k = First; k < First + 16; k += 8) {
      const auto words = [&](int at) {
        return CATLASS_EACH(vreinterpretq_s32_s8,
                            D::weights(codes + at * Bits / 32 * kVectorBytes, at % 8 != 0));
      };
      const Sums low = words(k), high = words(k + 4);
      const Sums front = CATLASS_EACH(vzip1q_s32, low, high), back = CATLASS_EACH(vzip2q_s32, low, high);
      CATLASS_UNROLL
      for (int p = 0; p < Pairs; ++p) {
        const int8x16_t rows =
            vcombine_s8(vld1_s8(a[2 * p].codes + k), vld1_s8(a[smaller(2 * p + 1, Rows - 1)].codes + k));
        const auto add = [rows](auto sum, auto columns) {
          return vmmlaq_s32(sum, vreinterpretq_s8_s32(columns), rows);
        };
        sums[p] = {each(add, sums[p].front, front), each(add, sums[p].back, back)};
      }
    }
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const Int8Product& product, int panel) {
    PanelCursor<Bits> b(product.b, panel);
    Accumulators<Rows, 1> c;
    c.start(nullptr, 0, false);
    const Int8Group* a = product.a;
    for (const Int8Group* end = a + product.b.groups * Rows; a != end; a += Rows, b.next_group()) {
      if (product.prefetches) b.template prefetch<1>();
      PairSums pairs[(Rows + 1) / 2] = {};
      add_half<0, Rows>(pairs, a, b.codes);
      if (b.format.group == 32) add_half<16, Rows>(pairs, a, b.codes);
      Sums sums[Rows][1];
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][0] = each([&](auto quarter) { return quarter + D::start(a[r]); }, pairs[r / 2].row(r % 2));
      if (b.format.shifted) {
        Int8Tile<Bits, 0, D>::template add_scaled<true>(c, sums, a, b);
      } else {
        Int8Tile<Bits, 0, D>::template add_scaled<false>(c, sums, a, b);
      }
    }
    c.finish(product.c + panel * kLanes, product.ldc);
  }
};

void matrix_product(const Int8Product& product) {
  if (product.rows == 1) return int8_product(product);
  if (product.b.format.is_e2m1)
    return cover<MatrixTile<4, E2m1Dot>, Shapes::kInt8Rows>(product, product.b.panels);
  if (product.b.format.bits == 4) return cover<MatrixTile<4>, Shapes::kInt8Rows>(product, product.b.panels);
  cover<MatrixTile<8>, Shapes::kInt8Rows>(product, product.b.panels);
}

// The same for ExactTile, with usmmla. The depth is a multiple of 8.
struct ExactMatrixTile {
  static constexpr int panels(int) { return 1; }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const ExactProduct& product, int panel) {
    const uint8_t* codes = product.codes + panel * product.panel_bytes;
    const auto eight = [&](int row, int64_t k) {
      return vld1_s8(reinterpret_cast<const int8_t*>(product.a + smaller(row, Rows - 1) * product.lda) + k);
    };
    PairSums pairs[(Rows + 1) / 2] = {};
    for (int64_t k = 0; k < product.depth; k += 8, codes += 2 * kVectorBytes) {
      __builtin_prefetch(product.prefetch + k * kLanes, 0, 2);
      const Sums low = CATLASS_EACH(vreinterpretq_s32_u8, load_bytes(codes)),
                 high = CATLASS_EACH(vreinterpretq_s32_u8, load_bytes(codes + kVectorBytes));
      const Sums front = CATLASS_EACH(vzip1q_s32, low, high), back = CATLASS_EACH(vzip2q_s32, low, high);
      CATLASS_UNROLL
      for (int p = 0; p < (Rows + 1) / 2; ++p) {
        const int8x16_t rows = vcombine_s8(eight(2 * p, k), eight(2 * p + 1, k));
        const auto add = [rows](auto sum, auto columns) {
          return vusmmlaq_s32(sum, vreinterpretq_u8_s32(columns), rows);
        };
        pairs[p] = {each(add, pairs[p].front, front), each(add, pairs[p].back, back)};
      }
    }
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      int32_t* c = product.c + r * product.ldc + panel * kLanes;
      if (!product.accumulate) __builtin_memset(c, 0, kVectorBytes);
      add_sums(c, pairs[r / 2].row(r % 2));
    }
  }
};

void exact_matrix_product(const ExactProduct& product) {
  if (product.rows == 1 || product.depth % 8) return exact_product<ExactDot>(product);
  cover<ExactMatrixTile, Shapes::kExactRows>(product, product.panels);
}

}  // namespace

constinit const Tiles kI8mmTiles = [] {
  Tiles tiles = with_signed_weights<MatrixDots>(kTiles);
  tiles.int8_product = matrix_product;
  tiles.exact.product = exact_matrix_product;
  return tiles;
}();

}  // namespace catlass::cpu
