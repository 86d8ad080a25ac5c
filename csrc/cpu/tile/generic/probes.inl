// Loops with nothing but the instruction or the traffic whose limit they measure.

// Hides a pointer from the optimizer, so that what it points to is loaded again in each round.
template <class T>
CATLASS_INLINE const T* opaque(const T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

int64_t probe_int8(int64_t rounds, float* sink) {
  constexpr int kChains = Shapes::kProbeChains;
  alignas(64) static constexpr uint8_t kCodes[kChains][kVectorBytes] = {};
  static constexpr Int8Group kGroup = {};
  using D = Dot<4>;
  auto four = D::activations(opaque(&kGroup)->codes);
  D::Weights weights[2] = {D::weights(opaque(kCodes[0]), false), D::weights(opaque(kCodes[1]), false)};
  D::Sum sums[kChains];
  CATLASS_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = D::first(D::weights(opaque(kCodes[i]), false), four, kGroup);
  for (int64_t round = 0; round < rounds; ++round) {
    CATLASS_UNROLL
    for (int i = 0; i < kChains; ++i) {
      // Two instructions share a load, or loads can set the pace. A narrow register takes two for one sum.
      if (i % 2 == 0 || sizeof four < kVectorBytes) four = D::activations(opaque(&kGroup)->codes);
      sums[i] = D::add(sums[i], weights[i % 2], four);
    }
  }
  CATLASS_UNROLL
  for (int i = 0; i < kChains; ++i) *sink += sum_lanes(D::total(sums[i], kGroup));
  return rounds * kChains * kLanes * 4 * 2;
}

int64_t probe_fp32(int64_t rounds, float* sink) {
  constexpr int kChains = Shapes::kProbeChains;
  const Vec factor = splat(*sink);
  static constexpr float kZeros[kLanes] = {};
  Vec sums[kChains];
  CATLASS_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = load(opaque(kZeros));
  for (int64_t round = 0; round < rounds; ++round) {
    CATLASS_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = fma(sums[i], factor, factor);
  }
  CATLASS_UNROLL
  for (int i = 0; i < kChains; ++i) *sink += sum_lanes(sums[i]);
  return rounds * kChains * kLanes * 2;
}

// `count` is a multiple of 64 * streams.
void probe_read(const float* data, int64_t count, int streams, float* sink) {
  constexpr int kUnroll = 4;
  const int64_t length = count / streams;
  Vec sums[kUnroll] = {splat(0), splat(0), splat(0), splat(0)};
  for (int64_t i = 0; i < length; i += kUnroll * kLanes) {
    for (int stream = 0; stream < streams; ++stream) {
      CATLASS_UNROLL
      for (int j = 0; j < kUnroll; ++j) {
        const float* line = data + stream * length + i + j * kLanes;
        __builtin_prefetch(line + 1024);
        sums[j] = sums[j] + load(line);
      }
    }
  }
  *sink += sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}
