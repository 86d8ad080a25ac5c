// The passes in the compiler's generic vectors of 128 bits, which become NEON on Arm and SSE2 on x86.
#include "sampling/passes.h"

namespace catlass::sampling {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

Floats max(Floats a, Floats b) { return a > b ? a : b; }

float largest_lane(Floats x) {
  const Floats pairs = max(x, Floats{x[2], x[3], x[0], x[1]});
  return max(pairs, Floats{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
}

template <Side kSide>
uint32_t compare(Floats x, Floats pivot) {
  const Ints is_on_side = kSide == Side::kBelow ? x < pivot : kSide == Side::kAbove ? x > pivot : x >= pivot;
  const Ints bits = is_on_side & Ints{1, 2, 4, 8};
  const Ints pairs = bits | Ints{bits[2], bits[3], bits[0], bits[1]};
  return pairs[0] | pairs[1];
}

int store_chosen(float* to, Floats x, uint32_t bits) {
  int count = 0;
  for (int lane = 0; lane < 4; ++lane) {
    to[count] = x[lane];
    count += bits >> lane & 1;
  }
  return count;
}

#include "sampling/passes.inl"

}  // namespace

constinit const Passes kPortablePasses = kPasses;

}  // namespace catlass::sampling
