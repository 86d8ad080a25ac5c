// The passes on NEON.
#include <arm_neon.h>

#include "sampling/isa/lanes.h"

namespace catlass::sampling {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
float largest_lane(Floats x) { return vmaxvq_f32(x); }

template <Side kSide>
int store_side(float* to, Floats x, Floats pivot) {
  static constexpr LaneOrders<4> kOrders;
  // One sum across the lanes gives a bit for each chosen lane, and above those bits their count.
  const uint32_t sum = vaddvq_u32(Words(is_on_side<kSide>(x, pivot)) & Words{17, 18, 20, 24});
  const Words lanes = vld1q_u32(kOrders.lanes[sum % 16]);
  const Words bytes = lanes * 0x04040404 + 0x03020100;
  vst1q_f32(to, vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(x), vreinterpretq_u8_u32(bytes))));
  return sum / 16;
}

#include "sampling/passes.inl"

}  // namespace

constinit const Passes kNeonPasses = kPasses;

}  // namespace catlass::sampling
