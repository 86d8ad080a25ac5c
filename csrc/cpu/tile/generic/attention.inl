// The steps of attention between its two matrix products.

template <DType Type>
CATLASS_INLINE void transpose_typed(const void* const* keys, int64_t size, float* out) {
  for (int64_t d = 0; d < size; d += kLanes) {
    Vec square[kLanes];
    if (d + kLanes <= size) {
      CATLASS_UNROLL
      for (int j = 0; j < kLanes; ++j) square[j] = load_as(keys[j], Type, d);
      transpose(square, out + d * kLanes);
    } else {
      Vec ragged[kLanes];
      for (int j = 0; j < kLanes; ++j) ragged[j] = load_until(keys[j], Type, d, size);
      transpose(ragged, out + d * kLanes);
    }
  }
}

void transpose_keys(const void* const* keys, DType type, int64_t size, float* out) {
  if (type == DType::kFloat32) return transpose_typed<DType::kFloat32>(keys, size, out);
  if (type == DType::kFloat16) return transpose_typed<DType::kFloat16>(keys, size, out);
  transpose_typed<DType::kBfloat16>(keys, size, out);
}

struct HalfScoreTile {
  static constexpr int kDepth = 2 * kLanes;
  static constexpr int panels(int rows) { return smaller(2, Shapes::dense_panels(rows)); }

  // Lanes past the last key repeat it.
  CATLASS_INLINE static void transpose_panel(const HalfScores& job, int64_t first, int64_t d, uint16_t* out) {
    const uint16_t* rows[kLanes];
    const uint16_t *key = job.keys + first * job.stride, *last = job.keys + (job.count - 1) * job.stride;
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; ++j, key += job.stride) rows[j] = key < last ? key : last;
    transpose_halves(rows, d, out);
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const HalfScores& given, int panel) {
    const HalfScores job = given;
    const char* ahead = reinterpret_cast<const char*>(job.keys + panel * kLanes * job.stride) + job.prefetch;
    Accumulators<Rows, Panels> c;
    c.start(nullptr, 0, false);
    for (int64_t d = 0; d < job.size; d += kDepth) {
      alignas(64) uint16_t columns[Panels][kDepth * kLanes];
      for (int p = 0; p < Panels; ++p) transpose_panel(job, (panel + p) * kLanes, d, columns[p]);
#pragma GCC unroll 2
      for (int i = 0; i < kDepth; ++i, ahead += Panels * kVectorBytes / 2) {
        __builtin_prefetch(ahead, 0, 1);
        Vec row[Panels];
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) row[p] = load_fp16(columns[p] + i * kLanes);
        c.add(job.queries + d + i, job.size, row);
      }
    }
    c.finish(job.scores + panel * kLanes, kKeyBlock);
  }
};

void half_scores(const HalfScores& job) {
  cover<HalfScoreTile, Shapes::kDenseRows>(job, static_cast<int>((job.count + kLanes - 1) / kLanes));
}

SoftmaxState softmax(const SoftmaxRow& row) {
  float* scores = row.scores;
  const int begin = row.first / kLanes * kLanes;
  const int end = (row.last + kLanes - 1) / kLanes * kLanes;
  if (row.softcap > 0) {
    const Vec cap = splat(row.softcap);
    for (int i = begin; i < end; i += kLanes) store(scores + i, cap * tanh(load(scores + i) / cap));
  }
  if (row.bias) {
    for (int i = row.first; i < row.last; ++i) scores[i] += row.bias[i];
  }
  for (int i = begin; i < row.first; ++i) scores[i] = -__builtin_inff();
  for (int i = row.last; i < end; ++i) scores[i] = -__builtin_inff();

  // Starting above -infinity makes a wholly masked block give zeros, not NaN.
  Vec highest = splat(-kFloatMax);
  for (int i = begin; i < end; i += kLanes) highest = max(load(scores + i), highest);
  const float largest = max_lanes(highest);
  Vec total = splat(0);
  for (int i = begin; i < end; i += kLanes) {
    const Vec weight = exp(load(scores + i) - splat(largest));
    store(scores + i, weight);
    total = total + weight;
  }
  return {largest, sum_lanes(total)};
}

// Of two softmaxes that are merged, the one with the smaller maximum fades, and the other gets the factor 1.
CATLASS_INLINE Vec fade(Vec lead) { return exp(min(lead, splat(0))); }

CATLASS_INLINE SoftmaxState merged(SoftmaxState earlier, float earlier_factor, SoftmaxState block,
                                   float block_factor) {
  return {block.largest > earlier.largest ? block.largest : earlier.largest,
          earlier.total * earlier_factor + block.total * block_factor};
}

CATLASS_INLINE void merge_vector(float* values, float earlier_factor, Vec block, float block_factor) {
  store(values, fma(block, splat(block_factor), load(values) * splat(earlier_factor)));
}

void merge(SoftmaxState& state, float* values, SoftmaxState block, const float* block_values, int64_t size) {
  const bool block_leads = block.largest > state.largest;
  alignas(64) float faded[kLanes];
  store(faded, fade(splat(block_leads ? state.largest - block.largest : block.largest - state.largest)));
  const float earlier_factor = block_leads ? faded[0] : 1;
  const float block_factor = block_leads ? 1 : faded[0];
  for (int64_t i = 0; i < size; i += kLanes)
    merge_vector(values + i, earlier_factor, load(block_values + i), block_factor);
  state = merged(state, earlier_factor, block, block_factor);
}

void rotate_head(const HeadRotation& given) {
  const auto [x, size, cos, sin, pairs, interleaved, scale, out] = given;
  int64_t pair = 0;
  for (; !interleaved && pair + kLanes <= pairs; pair += kLanes) {
    const Vec a = load(x + pair);
    const Vec b = load(x + pairs + pair);
    store(out + pair, (a * load(cos + pair) - b * load(sin + pair)) * splat(scale));
    store(out + pairs + pair, (b * load(cos + pair) + a * load(sin + pair)) * splat(scale));
  }
  const auto turn = [&, job = given](int64_t index, int64_t first, int64_t second) {
    const float a = job.x[first];
    const float b = job.x[second];
    job.out[first] = (a * job.cos[index] - b * job.sin[index]) * job.scale;
    job.out[second] = (b * job.cos[index] + a * job.sin[index]) * job.scale;
  };
  if (interleaved) {
    for (; pair < pairs; ++pair) turn(pair, 2 * pair, 2 * pair + 1);
  } else {
    for (; pair < pairs; ++pair) turn(pair, pair, pairs + pair);
  }
  for (int64_t d = 2 * pairs; d < size; d += kLanes)
    store_until(out, DType::kFloat32, d, size, load_until(x, DType::kFloat32, d, size) * splat(scale));
}

void store_scaled(const float* values, float factor, void* to, DType type, int64_t count) {
  with_float_type(type, [=]<DType Type>() {
    for (int64_t d = 0; d < count; d += kLanes)
      store_until(to, Type, d, count, load(values + d) * splat(factor));
  });
}
