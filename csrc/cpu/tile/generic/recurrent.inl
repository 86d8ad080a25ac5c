// Microkernels of the layers that carry a state from token to token.

// `Taps` is 0 for any number. With a known one, the weights stay in registers.
template <int Taps>
CATLASS_INLINE void convolve(const ShortConv job) {
  constexpr DType kWide = DType::kFloat32;
  const int64_t taps = Taps ? Taps : job.taps;
  for (int64_t c = 0; c < job.columns; c += kLanes) {
    const auto weight_at = [&](int64_t j) {
      return load_until(job.weight + j * job.ldw, kWide, c, job.columns);
    };
    Vec weights[Taps + 1];
    CATLASS_UNROLL
    for (int j = 0; j < Taps; ++j) weights[j] = weight_at(j);
    const Vec bias = job.bias ? load_until(job.bias, kWide, c, job.columns) : splat(0);
    for (int64_t t = 0; t < job.rows; ++t) {
      Vec sum = bias;
      CATLASS_UNROLL
      for (int64_t j = 0; j < taps; ++j)
        sum = fma(Taps ? weights[j] : weight_at(j), load(job.x + (t + j) * job.ldx + c), sum);
      sum = job.activation == Activation::kSilu ? times_sigmoid(sum, sum) : sum;
      if (job.gate) sum = sum * load_until(job.gate + t * job.ldg, kWide, c, job.columns);
      store_until(job.y + t * job.ldy, kWide, c, job.columns, sum);
    }
  }
}

void short_conv(const ShortConv& job) {
  job.taps == 4 ? convolve<4>(job) : job.taps == 3 ? convolve<3>(job) : convolve<0>(job);
}

// Takes some columns of the state through all tokens. Between tokens they lie side by side in the L1 cache.
// One pass updates them, reads them with q, and reads them with the next token's k.
template <bool Corrects>
struct RecurrenceTile {
  template <bool LooksAhead, bool Stores, int Panels>
  CATLASS_INLINE static void step(const Recurrence& job, int64_t t, int64_t column, const float* from,
                                  int64_t from_stride, Vec (&recalled)[Panels]) {
    const bool is_last = Stores && t + 1 == job.tokens;
    float* to = is_last ? job.present + column : job.scratch;
    const int64_t to_stride = is_last ? job.width : Panels * kLanes, size = job.key_size;
    const float *q = job.q + t * size, *k = job.k + t * size;
    const float* next_state = job.next_state + column * size;
    const Vec decay = splat(job.decays[t]);
    Vec u[Panels], y[Panels];
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const Vec v = load(job.v + t * job.width + column + p * kLanes);
      u[p] = splat(job.rates[t]) * (Corrects ? v - decay * recalled[p] : v);
      y[p] = recalled[p] = splat(0);
    }
    for (int64_t i = 0; i < size; ++i, from += from_stride, to += to_stride, next_state += Panels * kLanes) {
      const Vec key = splat(k[i]), query = splat(q[i]), next_key = splat(LooksAhead ? k[size + i] : 0);
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const Vec state = fma(key, u[p], decay * load(from + p * kLanes));
        if constexpr (Stores) store(to + p * kLanes, state);
        y[p] = fma(query, state, y[p]);
        if constexpr (LooksAhead) recalled[p] = fma(next_key, state, recalled[p]);
        if (!LooksAhead && is_last) __builtin_prefetch(next_state + p * kLanes, 0, 2);
      }
    }
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) store(job.y + t * job.width + column + p * kLanes, y[p]);
  }

  template <int, int Panels>
  [[gnu::noinline]] static void run(const Recurrence& given, int panel) {
    const Recurrence job = given;
    const int64_t column = panel * kLanes;
    const float* from = job.past + column;
    int64_t stride = job.width;
    Vec recalled[Panels];
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) recalled[p] = splat(0);
    for (int64_t i = 0; Corrects && i < job.key_size; ++i) {
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p)
        recalled[p] = fma(splat(job.k[i]), load(from + i * stride + p * kLanes), recalled[p]);
    }
    for (int64_t t = 0; t + 1 < job.tokens; ++t, from = job.scratch, stride = Panels * kLanes)
      step<Corrects, true>(job, t, column, from, stride, recalled);
    if (job.present) return step<false, true>(job, job.tokens - 1, column, from, stride, recalled);
    step<false, false>(job, job.tokens - 1, column, from, stride, recalled);
  }
};

void recur(const Recurrence& job) {
  // A panel needs fewer registers here than in the highest dense tile.
  constexpr int kPanels = Shapes::dense_panels(Shapes::kDenseRows);
  const int panels = static_cast<int>(job.width / kLanes);
  job.corrects ? cover_panels<RecurrenceTile<true>, 1, kPanels>(job, 0, panels)
               : cover_panels<RecurrenceTile<false>, 1, kPanels>(job, 0, panels);
}
