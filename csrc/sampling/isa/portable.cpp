// The passes for any little-endian CPU, in the compiler's generic vectors.
#include "sampling/isa/lanes.h"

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
int store_side(float* to, Floats x, Floats pivot) {
  int count = 0;
  for (int lane = 0; lane < 4; ++lane) {
    to[count] = x[lane];
    count += is_on_side<kSide>(x[lane], pivot[lane]) ? 1 : 0;
  }
  return count;
}

#include "sampling/passes.inl"

}  // namespace

constinit const Passes kPortablePasses = kPasses;

}  // namespace catlass::sampling
