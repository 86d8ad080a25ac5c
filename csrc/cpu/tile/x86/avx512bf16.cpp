// Products of bf16 pairs, which add to the AVX-512 tiles where the CPU has them.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/avx512_intrinsics.h"

namespace catlass::cpu {
namespace {

using Vec = float __attribute__((vector_size(64)));
using Ints = long long __attribute__((vector_size(64)));

constexpr int kRows = 6;

void pack_row(const float* x, int64_t count, uint32_t* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const __m256i halves = _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_loadu_si512(x + i), 16));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i / 2), halves);
  }
}

void pack_slab(const void* b, DType type, int64_t panel_stride, int64_t k_stride, int panels, int64_t depth,
               uint32_t* out) {
  const auto low_halves = [&](int p, int64_t k) -> Ints {
    const int64_t index = p * panel_stride + k * k_stride;
    if (p >= panels || k >= depth) return _mm512_setzero_si512();
    if (type == DType::kFloat32)
      return _mm512_srli_epi32(_mm512_loadu_si512(static_cast<const float*>(b) + index), 16);
    const uint16_t* codes = static_cast<const uint16_t*>(b) + index;
    __builtin_prefetch(codes + 2048);
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
  };
  for (int64_t k = 0; k < depth || k % 32; k += 2) {
    for (int p = 0; p < kStripPanels; ++p, out += kLanes)
      _mm512_storeu_si512(out, low_halves(p, k) | _mm512_slli_epi32(low_halves(p, k + 1), 16));
  }
}

template <int Rows>
void multiply_band(const PairProduct& given) {
  if constexpr (Rows > 1) {
    if (given.rows < Rows) return multiply_band<Rows - 1>(given);
  }
  const PairProduct job = given;
  Vec sums[Rows * kStripPanels];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kStripPanels; ++i) sums[i] = _mm512_loadu_ps(job.c + i * kLanes);
  for (int64_t pair = 0; pair < job.pairs; ++pair) {
    Ints b[kStripPanels];
#pragma GCC unroll 4
    for (int p = 0; p < kStripPanels; ++p) b[p] = _mm512_loadu_si512(job.b + pair * kStrip + p * kLanes);
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kStripPanels; ++i) {
      const Ints a = _mm512_set1_epi32(static_cast<int>(job.a[i / kStripPanels * job.lda + pair]));
      Vec sum = sums[i];
      asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b[i % kStripPanels]));
      sums[i] = sum;
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kStripPanels; ++i) _mm512_storeu_ps(job.c + i * kLanes, sums[i]);
}

void product(const PairProduct& given) {
  for (PairProduct rest = given; rest.rows > 0; rest.rows -= kRows) {
    multiply_band<kRows>(rest);
    rest.a += kRows * rest.lda;
    rest.c += kRows * kStrip;
  }
}

}  // namespace

constinit const PairTiles kAvx512Bf16Tiles = {256, pack_row, pack_slab, product};

}  // namespace catlass::cpu
