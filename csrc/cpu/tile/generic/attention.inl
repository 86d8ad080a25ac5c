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

// Gives -infinity to the lanes outside [first, last), even if they hold a NaN.
CATLASS_INLINE Vec hide_outside(Vec scores, int first, int last) {
  static constexpr auto kEdges = [] {
    struct {
      float of[3 * kLanes];
    } edges = {};
    for (int i = 0; i < kLanes; ++i) edges.of[i] = edges.of[2 * kLanes + i] = -__builtin_inff();
    return edges;
  }();
  const auto lane = [](int index) { return index < 0 ? 0 : smaller(index, kLanes); };
  const Vec mask = load(kEdges.of + kLanes - lane(first)) + load(kEdges.of + 2 * kLanes - lane(last));
  return zero_below(scores, mask, 0) + mask;
}

// The keys of a block that one row sees, and the whole vectors that hold them.
struct SeenKeys {
  CATLASS_INLINE explicit SeenKeys(const Range& keys)
      : first(static_cast<int>(keys.begin)),
        last(static_cast<int>(keys.end)),
        begin(first & -kLanes),
        end(first < last ? (last + kLanes - 1) & -kLanes : begin) {}

  int first, last;
  int begin, end;
};

CATLASS_INLINE void add_bias(float* scores, SeenKeys keys, const float* bias) {
  int i = keys.first;
  for (; i < keys.last && i % kLanes != 0; ++i) scores[i] += bias[i];
  for (; i + kLanes <= keys.last; i += kLanes) store(scores + i, load(scores + i) + load(bias + i));
  for (; i < keys.last; ++i) scores[i] += bias[i];
}

// Finishes a row's scores, and returns the largest.
CATLASS_INLINE float largest_score(float* scores, SeenKeys keys, float softcap, const float* bias) {
  if (softcap > 0) {
    const Vec cap = splat(softcap);
    for (int i = keys.begin; i < keys.end; i += kLanes) store(scores + i, cap * tanh(load(scores + i) / cap));
  }
  if (bias) add_bias(scores, keys, bias);
  const auto hide = [&](int i) {
    store(scores + i, hide_outside(load(scores + i), keys.first - i, keys.last - i));
  };
  if (keys.first != keys.begin) hide(keys.begin);
  if (keys.last != keys.end) hide(keys.end - kLanes);
  // Starting above -infinity makes a wholly masked block give zeros, not NaN.
  Vec highest = splat(-kFloatMax);
  for (int i = keys.begin; i < keys.end; i += kLanes) highest = max(load(scores + i), highest);
  return max_lanes(highest);
}

// Turns scores[first, end) into weights, and adds those to `total`.
template <int Count = Shapes::kExpsTogether>
CATLASS_INLINE Vec add_weights(float* scores, int first, int end, Vec largest, Vec total) {
  for (; first + Count * kLanes <= end; first += Count * kLanes) {
    Vec weights[Count];
    CATLASS_UNROLL
    for (int i = 0; i < Count; ++i) weights[i] = load(scores + first + i * kLanes) - largest;
    exp_of_each(weights);
    CATLASS_UNROLL
    for (int i = 0; i < Count; ++i) {
      store(scores + first + i * kLanes, weights[i]);
      total = total + weights[i];
    }
  }
  if constexpr (Count > 1) return add_weights<Count / 2>(scores, first, end, largest, total);
  return total;
}

// All the maxima come first, so that no row's weights wait for its own.
void softmax(const SoftmaxBand& given) {
  const SoftmaxBand band = given;
  for (int r = 0; r < band.rows; ++r) {
    const SeenKeys keys(band.seen[r]);
    if (keys.begin == keys.end) continue;
    band.states[r].largest = largest_score(band.scores + r * kKeyBlock, keys, band.softcap,
                                           band.biases ? band.biases[r] : nullptr);
  }
  for (int r = 0; r < band.rows; ++r) {
    const SeenKeys keys(band.seen[r]);
    if (keys.begin == keys.end) continue;
    band.states[r].total = sum_lanes(add_weights(band.scores + r * kKeyBlock, keys.begin, keys.end,
                                                 splat(band.states[r].largest), splat(0)));
  }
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

void merge(const BandMerge& given) {
  const BandMerge band = given;
  const auto is_merged = [&](int r) { return !band.seen || band.seen[r].begin < band.seen[r].end; };
  // Each row's lead of its earlier blocks over this one, and then the reverse. One exp gives all the factors.
  alignas(64) float factors[kLanes] = {};
  static_assert(2 * kMostBandRows <= kLanes);
  for (int r = 0; r < band.rows; ++r) {
    if (!is_merged(r)) continue;
    factors[r] = band.states[r].largest - band.block_states[r].largest;
    factors[kMostBandRows + r] = -factors[r];
  }
  store(factors, fade(load(factors)));
  for (int r = 0; r < band.rows; ++r) {
    if (!is_merged(r)) continue;
    const float earlier_factor = factors[r];
    const float block_factor = factors[kMostBandRows + r];
    for (int64_t i = r * band.size; i < (r + 1) * band.size; i += kLanes)
      merge_vector(band.values + i, earlier_factor, load(band.block_values + i), block_factor);
    band.states[r] = merged(band.states[r], earlier_factor, band.block_states[r], block_factor);
  }
}

CATLASS_INLINE void rotate_token(const HeadRotation& job) {
  const float* x = job.x;
  const int64_t pairs = job.pairs;
  const Vec scale = splat(job.scale);
  int64_t pair = 0;
  for (; !job.interleaved && pair + kLanes <= pairs; pair += kLanes) {
    const Vec a = load(x + pair);
    const Vec b = load(x + pairs + pair);
    const Vec cos = load(job.cos + pair);
    const Vec sin = load(job.sin + pair);
    store(job.out + pair, (a * cos - b * sin) * scale);
    store(job.out + pairs + pair, (b * cos + a * sin) * scale);
  }
  const auto turn = [&](int64_t index, int64_t first, int64_t second) {
    const float a = x[first];
    const float b = x[second];
    job.out[first] = (a * job.cos[index] - b * job.sin[index]) * job.scale;
    job.out[second] = (b * job.cos[index] + a * job.sin[index]) * job.scale;
  };
  if (job.interleaved) {
    for (; pair < pairs; ++pair) turn(pair, 2 * pair, 2 * pair + 1);
  } else {
    for (; pair < pairs; ++pair) turn(pair, pair, pairs + pair);
  }
  for (int64_t d = 2 * pairs; d < job.size; d += kLanes)
    store_until(job.out, DType::kFloat32, d, job.size, load_until(x, DType::kFloat32, d, job.size) * scale);
}

void rotate_head(const HeadRotation& given) {
  // A head's tokens lie too far apart for the CPU to fetch them ahead.
  constexpr int kAhead = 12;
  for (HeadRotation job = given; job.count > 0; --job.count) {
    for (int64_t d = 0; given.count > 1 && d < job.size; d += kLanes)
      __builtin_prefetch(job.x + kAhead * job.x_stride + d);
    rotate_token(job);
    job.x += job.x_stride;
    job.out += job.out_stride;
    job.cos += job.pairs;
    job.sin += job.pairs;
  }
}

void store_scaled(const float* values, float factor, void* to, DType type, int64_t count) {
  with_float_type(type, [=]<DType Type>() {
    for (int64_t d = 0; d < count; d += kLanes)
      store_until(to, Type, d, count, load(values + d) * splat(factor));
  });
}
