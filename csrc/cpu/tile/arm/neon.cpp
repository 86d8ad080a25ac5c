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

}  // namespace

constinit const Tiles kNeonTiles = kTiles;

}  // namespace catlass::cpu
