// The passes on AVX2.
#include <immintrin.h>

#include "sampling/isa/lanes.h"

namespace catlass::sampling {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

float largest_lane(Floats x) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ps(two, _mm_movehdup_ps(two)));
}

template <Side kSide>
int store_side(float* to, Floats x, Floats pivot) {
  static constexpr LaneOrders<8> kOrders;
  const int bits = _mm256_movemask_ps(Floats(is_on_side<kSide>(x, pivot)));
  const __m256i order = _mm256_load_si256(reinterpret_cast<const __m256i*>(kOrders.lanes[bits]));
  _mm256_storeu_ps(to, _mm256_permutevar8x32_ps(x, order));
  return __builtin_popcount(bits);
}

#include "sampling/passes.inl"

}  // namespace

constinit const Passes kAvx2Passes = kPasses;

}  // namespace catlass::sampling
