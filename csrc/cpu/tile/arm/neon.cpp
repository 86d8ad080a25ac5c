// The vector layer on NEON with the dot-product extension.
#include <arm_neon.h>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

#include "cpu/tile/arm/neon_vectors.inl"

// A fifth register sums the activations, to give back what centring the codes took.
struct ExactDot : Dot<8> {
  static constexpr int kWords = 1, kSteps = 1 << 20;
  struct Sum {
    Sums centred;
    int32x4_t activations;
  };

  CATLASS_INLINE static Sum add(Sum sum, Weights weights, int8x16_t four) {
    return {Dot<8>::add(sum.centred, weights, four), vdotq_s32(sum.activations, vdupq_n_s8(1), four)};
  }
  CATLASS_INLINE static void add_to(int32_t* c, Sum sum) {
    add_sums(c, each([&](auto q) { return vaddq_s32(q, vshlq_n_s32(sum.activations, 7)); }, sum.centred));
  }
};

#include "cpu/tile/generic/all.inl"
// The generic tiles end here.
#include "cpu/tile/arm/rotated.inl"

// sdot multiplies four k of four columns by those of one row.
struct LaneDots {
  template <int Rows>
  using Sums = int32x4_t[Rows][kQuarters];

  CATLASS_INLINE static int8x16x2_t arrange(int8x16_t first, int8x16_t second) { return {{first, second}}; }

  template <int Rows>
  CATLASS_INLINE static void add(Sums<Rows>& sums, const uint8_t* weights, const int8x16_t (&rows)[Rows]) {
    unrolled<2>([&]<int Eight>() __attribute__((always_inline)) {
      CATLASS_UNROLL
      for (int q = 0; q < kQuarters; ++q) {
        const int8x16x2_t steps = unpacked_eight(weights, Eight, q);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][q] = vdotq_laneq_s32(sums[r][q], steps.val[0], rows[r], 2 * Eight);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][q] = vdotq_laneq_s32(sums[r][q], steps.val[1], rows[r], 2 * Eight + 1);
        keep_order();
      }
    });
  }

  template <int Rows>
  CATLASS_INLINE static int32x4_t quarter(const Sums<Rows>& sums, int row, int q) {
    return sums[row][q];
  }
};

}  // namespace

constinit const Tiles kNeonTiles = with_signed_weights<LaneDots>(kTiles);

}  // namespace catlass::cpu
