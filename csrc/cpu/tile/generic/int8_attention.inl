// Attention with integer products, on a block that int8_cache.inl has packed.
//
// Scores are in powers of two, and include each key's log_step. A row's highest score then belongs to the
// largest product of a weight and a value's scale, which gets the top code. One search for a maximum thus
// serves both the softmax and the rounding.

// Replaces each x <= 0 by about 2^x / RoughExp2::kFactor. That stops falling at 2^-90, so that no later
// product is subnormal. The vectors take each step together, since one alone would wait for the step before.
template <int Count>
CATLASS_INLINE void rough_exp2(Vec (&x)[Count]) {
  Vec whole[Count];
  Vec series[Count];
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Vec power = max(splat(-90), x[i]);
    whole[i] = nearest(power);
    x[i] = power - whole[i];
    series[i] = x[i] + splat(RoughExp2::kSquare);
  }
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) series[i] = fma(series[i], x[i], splat(RoughExp2::kLinear));
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) series[i] = fma(series[i], x[i], splat(RoughExp2::kConstant));
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = times_pow2(series[i], whole[i]);
}

// The type parameter keeps the compiler from looking for a function that this instruction set lacks.
template <class V>
CATLASS_INLINE void store_weight_codes(int8_t* to, V weights, V scales) {
  if constexpr (kTakesUnsigned<>) {
    product_to_uint8(to, weights, scales);
  } else {
    round_to_int8(to, fma(weights, scales, splat(-kMiddleWeight)));
  }
}

// The rows that one register tile takes, and the keys of the block that they see.
struct AttentionBand {
  static constexpr int kMostRows = Shapes::kAttentionRows;

  int64_t first_row;
  int rows;
  int firsts[kMostRows];  // each row sees the keys from its first up to its last
  int lasts[kMostRows];
  int begin;  // the whole vectors that hold all of those
  int end;
  int common_begin;  // the keys that every row sees
  int common_end;
  float highest[kMostRows];
  alignas(64) float factors[kLanes];  // for merging: of each row's earlier blocks, and from kMostRows on of
                                      // this one
  alignas(64) float scores[kMostRows][kKeyBlock];
  static_assert(kMostRows <= kMostBandRows && 2 * kMostRows <= kLanes);

  // Returns whether any row sees a key.
  CATLASS_INLINE bool find_keys(const Int8Attention& job) {
    if (job.sees_all) {
      for (int r = 0; r < kMostRows; ++r) {
        firsts[r] = 0;
        lasts[r] = kKeyBlock;
      }
      begin = common_begin = 0;
      end = common_end = kKeyBlock;
      return true;
    }
    const auto within = [&](int64_t key) {
      return static_cast<int>(key < job.first_key ? 0 : smaller(key - job.first_key, kKeyBlock));
    };
    int front = kKeyBlock;
    int back = 0;
    int common_front = 0;
    int common_back = kKeyBlock;
    for (int r = 0; r < rows; ++r) {
      const int first = firsts[r] = within(job.visible[first_row + r].begin);
      const int last = lasts[r] = within(job.visible[first_row + r].end);
      common_front = first > common_front ? first : common_front;
      common_back = last < common_back ? last : common_back;
      if (first >= last) continue;
      front = first < front ? first : front;
      back = last > back ? last : back;
    }
    begin = front / kLanes * kLanes;
    end = (back + kLanes - 1) / kLanes * kLanes;
    common_begin = common_front;
    common_end = common_back;
    return front < back;
  }

  // The factors start as each side's lead over the other, so that one exp gives them all.
  CATLASS_INLINE void find_factors() { store(factors, fade(load(factors))); }

  // The block's side of a row's merge.
  CATLASS_INLINE SoftmaxState state(int row, float total) const {
    if (firsts[row] >= lasts[row]) return {-kFloatMax, 0};
    return {highest[row] * (1 / kLog2E), total};
  }
};

template <int Rows>
struct Int8ScoreTile {
  using D = Dot<8>;
  static constexpr int kPanels = smaller(2, Shapes::kAttentionPanels);

  // Adds the products with the keys from `first` on to `c`.
  template <int Panels>
  CATLASS_INLINE static void multiply(const Int8Attention& job, int64_t row, int first,
                                      Accumulators<Rows, Panels>& c, Upcoming& next) {
    const Int8Keys& keys = job.keys;
    const int64_t panel_bytes = kLanes * keys.width;
    const uint8_t* codes = keys.keys + first * keys.width;
    const Int8Group* a = job.queries + row;
    const float* scales = keys.key_scales + first;
    const float* const end = scales + keys.groups * kKeyBlock;
    do {
      D::Sum sums[Rows][Panels];
      CATLASS_UNROLL
      for (int k = 0; k < kCacheBlock; k += 4, codes += kVectorBytes) {
        D::Weights columns[Panels];
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) columns[p] = D::weights(codes + p * panel_bytes, false);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto four = D::activations(a[r].codes + k);
          CATLASS_UNROLL
          for (int p = 0; p < Panels; ++p)
            sums[r][p] = k == 0 ? D::first(columns[p], four, a[r]) : D::add(sums[r][p], columns[p], four);
        }
      }
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const Vec key_scales = load(scales + p * kLanes);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          c.at[r][p] = fma(D::total(sums[r][p], a[r]), key_scales * splat(a[r].scale), c.at[r][p]);
        fetch_line(next);
      }
      a += job.group_stride;
      scales += kKeyBlock;
    } while (scales != end);
  }

  // A hidden key later gets so small a weight that it changes no sum and no code.
  template <bool Caps, int Panels>
  CATLASS_INLINE static void score(const Int8Attention& job, AttentionBand& band, int first,
                                   Vec (&highest)[Rows], Upcoming& next) {
    Accumulators<Rows, Panels> c;
    c.start(job.keys.log_steps + first, 0, !Caps);
    multiply(job, band.first_row, first, c, next);
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const int key = first + p * kLanes;
      if constexpr (Caps) {
        const Vec cap = splat(job.softcap * kLog2E);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          c.at[r][p] = fma(cap, tanh(c.at[r][p] / cap), load(job.keys.log_steps + key));
      }
      if (__builtin_expect(key < band.common_begin || key + kLanes > band.common_end, 0)) {
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          c.at[r][p] = hide_outside(c.at[r][p], band.firsts[r] - key, band.lasts[r] - key);
      }
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) highest[r] = max(c.at[r][p], highest[r]);
    }
    c.finish(band.scores[0] + first, kKeyBlock);
  }

  template <bool Caps>
  [[gnu::noinline]] static void run(const Int8Attention& job, AttentionBand& band, Upcoming& upcoming) {
    Upcoming next = upcoming;
    Vec highest[Rows];
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) highest[r] = splat(-kFloatMax);
    const int end = band.end;
    int first = band.begin;
    for (; first + kPanels * kLanes <= end; first += kPanels * kLanes)
      score<Caps, kPanels>(job, band, first, highest, next);
    if (kPanels > 1 && first < end) score<Caps, 1>(job, band, first, highest, next);
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      band.highest[r] = max_lanes(highest[r]);
      const float lead = band.state(r, 0).largest - job.states[band.first_row + r].largest;
      band.factors[r] = -lead;
      band.factors[AttentionBand::kMostRows + r] = lead;
    }
    upcoming.fetched = next.fetched;
  }
};

// The products of some rows' codes with `Panels` vectors of the values, from element `d` on.
template <int Rows, int Panels>
struct WeightedValues {
  using D = Dot<8>;
  static constexpr int kGroupPanels = smaller(Panels, kCacheBlock / kLanes);

  CATLASS_INLINE WeightedValues(const Int8Attention& job, const AttentionBand& band, int64_t first_element)
      : d(first_element),
        width(job.keys.width),
        values(job.keys.values + (band.begin * width + 4 * d)),
        codes(job.codes + (d / kCacheBlock * kMostBandRows * kKeyBlock + band.begin)) {
    CATLASS_UNROLL
    for (int i = 0; i < Rows * Panels; ++i) sums[i / Panels][i % Panels] = D::Sum{};
  }

  template <class Own = D>
  CATLASS_INLINE static D::Sum add(D::Sum sum, D::Weights columns, const int8_t* four) {
    if constexpr (kTakesUnsigned<Own>) return Own::add_unsigned(sum, columns, D::activations(four));
    return D::add(sum, columns, D::activations(four));
  }

  CATLASS_INLINE void add_four_keys() {
    CATLASS_UNROLL
    for (int first = 0; first < Panels; first += kGroupPanels) {
      const int8_t* group = codes + first / kGroupPanels * kMostBandRows * kKeyBlock;
      D::Weights columns[kGroupPanels];
      CATLASS_UNROLL
      for (int p = 0; p < kGroupPanels; ++p)
        columns[p] = D::weights(values + (first + p) * kVectorBytes, false);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        CATLASS_UNROLL
        for (int p = 0; p < kGroupPanels; ++p)
          sums[r][first + p] = add(sums[r][first + p], columns[p], group + r * kKeyBlock);
      }
    }
    values += 4 * width;
    codes += 4;
  }

  // Adds the band's keys from `key` on, and merges the sums into the rows' results.
  CATLASS_INLINE void finish(const Int8Attention& job, const AttentionBand& band, int key, Upcoming& next) {
    const int end = band.end;
    for (int i = 0; i < Panels; ++i) fetch_line(next);
#pragma GCC unroll 1
    for (; key < end; key += 4) add_four_keys();
    Vec middles[Panels];
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      middles[p] = splat(0);
      for (int i = band.begin; !kTakesUnsigned<> && i < end; i += kLanes)
        middles[p] = middles[p] + load(job.keys.value_sums + i / kLanes * width + d + p * kLanes);
    }
    const int64_t stride = job.value_stride;
    float* out = job.values + band.first_row * stride + d;
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r, out += stride) {
      const float earlier_factor = band.factors[r];
      const float block_factor = band.factors[AttentionBand::kMostRows + r];
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const Vec sum = D::total(sums[r][p], Int8Group{});
        merge_vector(out + p * kLanes, earlier_factor, kTakesUnsigned<> ? sum : sum + middles[p],
                     block_factor);
      }
    }
  }

  const int64_t d;
  const int64_t width;
  const uint8_t* values;
  const int8_t* codes;
  D::Sum sums[Rows][Panels];
};

// Turns a band's scores into weights, and those into each group's codes. There are at least `SureGroups`.
template <int Rows, int SureGroups>
struct WeightCodes {
  static constexpr int kTogether = Shapes::kExpsTogether;

  CATLASS_INLINE WeightCodes(const Int8Attention& job, const AttentionBand& own)
      : band(own), keys(job.keys), codes(job.codes) {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) totals[r] = splat(0);
  }

  // For rows [First, Last) and the 16 keys from `key` on.
  template <int First = 0, int Last = Rows>
  CATLASS_INLINE void round(int64_t key) {
    constexpr int kCount = smaller(kTogether, Last - First);
    if constexpr (kCount > 0) {
      Vec weights[kCount];
      CATLASS_UNROLL
      for (int i = 0; i < kCount; ++i)
        weights[i] = load(band.scores[First + i] + key) - splat(band.highest[First + i]);
      rough_exp2(weights);
      CATLASS_UNROLL
      for (int i = 0; i < kCount; ++i)
        totals[First + i] = fma(weights[i], load(keys.inverse_steps + key), totals[First + i]);
      CATLASS_UNROLL
      for (int group = 0; group < SureGroups; ++group) store_group(weights, First, group, key);
#pragma GCC unroll 1
      for (int64_t group = SureGroups; group < keys.groups; ++group) store_group(weights, First, group, key);
      round<First + kCount, Last>(key);
    }
  }

  template <int Count>
  CATLASS_INLINE void store_group(const Vec (&weights)[Count], int row, int64_t group, int64_t key) {
    const Vec scales = load(keys.value_scales + group * kKeyBlock + key);
    CATLASS_UNROLL
    for (int i = 0; i < Count; ++i)
      store_weight_codes(codes + (group * kMostBandRows + row + i) * kKeyBlock + key, weights[i], scales);
  }

  CATLASS_INLINE void merge_states(SoftmaxState* states) const {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r)
      states[r] = merged(states[r], band.factors[r], band.state(r, sum_lanes(totals[r])),
                         band.factors[AttentionBand::kMostRows + r]);
  }

  const AttentionBand& band;
  const Int8Keys keys;
  int8_t* const codes;
  Vec totals[Rows];
};

template <int Rows>
struct Int8ValueTile {
  static constexpr int kPanels = Shapes::kAttentionPanels;

  // Multiplies the first values while later keys' weights are computed, which keeps both the adders and the
  // multipliers of a CPU busy. The weights stay two vectors ahead.
  [[gnu::noinline]] static void round_and_weigh(const Int8Attention& job, AttentionBand& band,
                                                Upcoming& upcoming) {
    constexpr int kLead = 2 * kLanes;
    Upcoming next = upcoming;
    WeightCodes<Rows, kPanels * kLanes / kCacheBlock> codes(job, band);
    const int end = band.end;
    int key = band.begin;
    codes.round(key);
    if (key + kLanes < end) codes.round(key + kLanes);
    band.find_factors();
    WeightedValues<Rows, kPanels> values(job, band, 0);
    for (; key + kLead < end; key += kLanes) {
      codes.template round<0, Rows / 2>(key + kLead);
      values.add_four_keys();
      values.add_four_keys();
      fetch_line(next);
      codes.template round<Rows / 2, Rows>(key + kLead);
      values.add_four_keys();
      values.add_four_keys();
      fetch_line(next);
    }
    codes.merge_states(job.states + band.first_row);
    values.finish(job, band, key, next);
    upcoming.fetched = next.fetched;
  }

  [[gnu::noinline]] static void round(const Int8Attention& job, AttentionBand& band) {
    band.find_factors();
    WeightCodes<Rows, 0> codes(job, band);
    for (int key = band.begin, end = band.end; key < end; key += kLanes) codes.round(key);
    codes.merge_states(job.states + band.first_row);
  }

  template <int Panels>
  [[gnu::noinline]] static void weigh(const Int8Attention& job, const AttentionBand& band, int64_t d,
                                      Upcoming& upcoming) {
    Upcoming next = upcoming;
    WeightedValues<Rows, Panels>(job, band, d).finish(job, band, band.begin, next);
    upcoming.fetched = next.fetched;
  }

  CATLASS_INLINE static void run(const Int8Attention& job, AttentionBand& band, Upcoming& next) {
    int64_t d = 0;
    if (kPanels > 1 && job.value_stride >= kPanels * kLanes) {
      round_and_weigh(job, band, next);
      d = kPanels * kLanes;
    } else {
      round(job, band);
    }
    for (; d + kPanels * kLanes <= job.value_stride; d += kPanels * kLanes)
      weigh<kPanels>(job, band, d, next);
    for (; kPanels > 2 && d + 2 * kLanes <= job.value_stride; d += 2 * kLanes) weigh<2>(job, band, d, next);
    for (; kPanels > 1 && d < job.value_stride; d += kLanes) weigh<1>(job, band, d, next);
  }
};

// Makes the band's height a template argument of `use`.
template <int Rows = AttentionBand::kMostRows, class Use>
CATLASS_INLINE void with_height(const AttentionBand& band, Use use) {
  if (band.rows == Rows) return use.template operator()<Rows>();
  if constexpr (Rows > 1) with_height<Rows - 1>(band, use);
}

// Each band is scored before the one before it is weighed, so that nothing waits for a band's maxima.
void int8_attention(const Int8Attention& job, Upcoming& next) {
  AttentionBand bands[2];
  for (AttentionBand& band : bands) store(band.factors, splat(0));
  AttentionBand* scored = nullptr;
  const auto weigh = [&] {
    if (scored) with_height(*scored, [&]<int Rows>() { Int8ValueTile<Rows>::run(job, *scored, next); });
  };
  for (int64_t row = 0; row < job.rows; row += AttentionBand::kMostRows) {
    AttentionBand& band = scored == bands ? bands[1] : bands[0];
    band.first_row = row;
    band.rows = static_cast<int>(smaller(AttentionBand::kMostRows, job.rows - row));
    if (!band.find_keys(job)) continue;
    with_height(band, [&]<int Rows>() {
      if (job.softcap > 0) return Int8ScoreTile<Rows>::template run<true>(job, band, next);
      Int8ScoreTile<Rows>::template run<false>(job, band, next);
    });
    weigh();
    scored = &band;
  }
  weigh();
}
