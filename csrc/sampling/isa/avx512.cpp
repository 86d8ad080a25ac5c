// The passes on AVX-512.
#include "cpu/tile/x86/avx512_intrinsics.h"
#include "sampling/passes.h"

namespace catlass::sampling {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
float largest_lane(Floats x) { return _mm512_reduce_max_ps(x); }

template <Side kSide>
int store_side(float* to, Floats x, Floats pivot) {
  constexpr int kTest = kSide == Side::kBelow ? _CMP_LT_OQ : kSide == Side::kAbove ? _CMP_GT_OQ : _CMP_GE_OQ;
  const __mmask16 bits = _mm512_cmp_ps_mask(x, pivot, kTest);
  // Compress within the register, since the instruction that compresses into memory is very slow on Zen 4.
  _mm512_storeu_ps(to, _mm512_mask_compress_ps(x, bits, x));
  return __builtin_popcount(bits);
}

#include "sampling/passes.inl"

}  // namespace

constinit const Passes kAvx512Passes = kPasses;

}  // namespace catlass::sampling
