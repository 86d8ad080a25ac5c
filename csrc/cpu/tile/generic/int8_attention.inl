// Attention with integer products, on an int8 cache. It uses the registers of rotated.inl.

using RegisterBytes = uint8_t __attribute__((vector_size(Register::kBytes)));

constexpr auto kCacheScales = [] {
  struct {
    float of[256];
  } table = {};
  for (int byte = 0; byte < 256; ++byte) table.of[byte] = widen_cache_scale(static_cast<uint8_t>(byte));
  return table;
}();

void narrow_cached(const float* x, int64_t size, int8_t* stored) {
  for (int64_t first = 0; first < size; first += kCacheBlock) {
    const int64_t count = smaller(kCacheBlock, size - first);
    const uint8_t byte = narrow_cache_scale(largest_magnitude(x + first, DType::kFloat32, count) / 127);
    const float scale = kCacheScales.of[byte];
    stored[size + first / kCacheBlock] = static_cast<int8_t>(byte);
    int8_t codes[kCacheBlock] = {};
    for (int i = 0; scale == scale && i < kCacheBlock; i += kLanes)
      round_to_int8(codes + i, load_until(x + first, DType::kFloat32, i, count) / splat(scale));
    count == kCacheBlock ? __builtin_memcpy(stored + first, codes, kCacheBlock)
                         : __builtin_memcpy(stored + first, codes, count);
  }
}

// Takes elements from a and b in turn, out of the lower or upper half of each 16 bytes.
template <int Half, class T, int... I>
CATLASS_INLINE T interleave(T a, T b, std::integer_sequence<int, I...>) {
  constexpr int kAll = sizeof...(I), kPart = 16 / sizeof a[0];
  return __builtin_shufflevector(a, b,
                                 (I % 2 * kAll + I / kPart * kPart + Half * kPart / 2 + I % kPart / 2)...);
}

// Deals the words to the 16-byte parts in turn, so that interleaving within parts leaves them in order.
template <int... I>
CATLASS_INLINE RegisterBytes deal_words(RegisterWords x, std::integer_sequence<int, I...>) {
  return RegisterBytes(__builtin_shufflevector(x, x, (I % 4 * (kRegisterLanes / 4) + I / 4)...));
}

// out[4 * d + j] = rows[j][first + d] + 128, for 64 values of d.
CATLASS_INLINE void interleave_values(const uint8_t* const* rows, int64_t first, uint8_t* out) {
  constexpr auto kBytes = std::make_integer_sequence<int, Register::kBytes>();
  constexpr auto kHalves = std::make_integer_sequence<int, Register::kBytes / 2>();
  CATLASS_UNROLL
  for (int byte = 0; byte < kVectorBytes; byte += Register::kBytes) {
    RegisterBytes dealt[4];
    CATLASS_UNROLL
    for (int j = 0; j < 4; ++j)
      dealt[j] = deal_words(load_register(rows[j] + first + byte) ^ 0x80808080u,
                            std::make_integer_sequence<int, kRegisterLanes>());
    const auto store_pairs = [&](RegisterBytes front, RegisterBytes back, uint8_t* to) {
      store_register(to, interleave<0>(RegisterHalves(front), RegisterHalves(back), kHalves));
      store_register(to + Register::kBytes,
                     interleave<1>(RegisterHalves(front), RegisterHalves(back), kHalves));
    };
    store_pairs(interleave<0>(dealt[0], dealt[1], kBytes), interleave<0>(dealt[2], dealt[3], kBytes),
                out + 4 * byte);
    store_pairs(interleave<1>(dealt[0], dealt[1], kBytes), interleave<1>(dealt[2], dealt[3], kBytes),
                out + 4 * byte + 2 * Register::kBytes);
  }
}

CATLASS_INLINE void pack_sixteen(const Int8Keys& out, int first, const uint8_t* keys, const uint8_t* values,
                                 int64_t stride, const uint8_t* next_keys, const uint8_t* next_values) {
  using D = Dot<8>;
  // One line at a time, since a CPU drops prefetches that come in a burst.
  const auto fetch = [](const uint8_t*& line) { __builtin_prefetch(line, 0, 1), line += kVectorBytes; };
  static constexpr Int8Group kMiddles = {
      {kMiddleWeight, kMiddleWeight, kMiddleWeight, kMiddleWeight}, 0, 0, {0, -128 * kLanes * kMiddleWeight}};
  for (int64_t d = 0; d < out.width; d += kVectorBytes) {
    uint8_t* panel = out.keys + (first * out.width + d * kLanes);
    Vec square[kLanes];
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      square[j] = load(reinterpret_cast<const float*>(keys + j * stride + d));
      if (j % 4 == 0) fetch(next_keys);
    }
    transpose(square, reinterpret_cast<float*>(panel));
    CATLASS_UNROLL
    for (int byte = 0; byte < kLanes * kVectorBytes; byte += Register::kBytes) {
      store_register(panel + byte, load_register(panel + byte) ^ 0x80808080u);
      if (byte % (4 * kVectorBytes) == 0) fetch(next_keys);
    }
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; j += 4) {
      const uint8_t* value = values + j * stride;
      const uint8_t* const rows[] = {value, value + stride, value + 2 * stride, value + 3 * stride};
      interleave_values(rows, d, out.values + ((first + j) * out.width + 4 * d));
      fetch(next_keys), fetch(next_keys);
    }
  }
  const auto four = D::activations(kMiddles.codes);
  float* sums = out.value_sums + first / kLanes * out.width;
  for (int64_t d = 0; d < out.width; d += kLanes) {
    const uint8_t* codes = out.values + (first * out.width + 4 * d);
    D::Sum sum = D::first(D::weights(codes, false), four, kMiddles);
    CATLASS_UNROLL
    for (int j = 4; j < kLanes; j += 4) sum = D::add(sum, D::weights(codes + j * out.width, false), four);
    store(sums + out.width + d, load(sums + d) + D::total(sum, kMiddles));
    fetch(next_values), fetch(next_values);
  }
  fetch(next_keys), fetch(next_values);
  for (int64_t group = 0; group < out.groups; ++group) {
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      out.key_scales[group * kKeyBlock + first + j] = kCacheScales.of[keys[j * stride + out.size + group]];
      out.value_scales[group * kKeyBlock + first + j] =
          kCacheScales.of[values[j * stride + out.size + group]];
      if (j % 4 == 0) fetch(next_values);
    }
  }
}

// The caller sets the row of value_sums at stored.first, and the later rows continue from it.
void pack_codes(const StoredKeys& given, const Int8Keys& into) {
  const StoredKeys stored = given;
  const Int8Keys out = into;
  for (int first = stored.first; first < stored.last; first += kLanes) {
    const int64_t offset = (first - stored.first) * stored.stride;
    const uint8_t *keys = stored.keys + offset, *values = stored.values + offset;
    pack_sixteen(out, first, keys, values, stored.stride, stored.next_keys ? stored.next_keys + offset : keys,
                 stored.next_values ? stored.next_values + offset : values);
  }
}

// A NaN among a value's scales moves to its key, so that it spoils only the rows that see it.
void settle_value_scales(const Int8Keys& out, int first, int last) {
  for (; first < last; first += kLanes) {
    Vec top = splat(0), nans = splat(0);
    for (int64_t group = 0; group < out.groups; ++group) {
      float* place = out.value_scales + group * kKeyBlock + first;
      const Vec scales = load(place), numbers = max(scales, splat(kCacheScales.of[128]));
      nans = fma(scales, splat(0), nans);
      top = max(top, numbers);
      store(place, numbers);
    }
    store(out.top_scales + first, top);
    store(out.key_scales + first, load(out.key_scales + first) + nans);
  }
}

void pack_int8_block(const StoredKeys& stored, const Int8Keys& out) {
  pack_codes(stored, out);
  settle_value_scales(out, stored.first, stored.last);
}

// exp(x) within 4e-6, for x <= 0. It stops falling at 2^-60, so that no later product is subnormal.
CATLASS_INLINE Vec rough_exp(Vec x) {
  const Vec power = max(splat(-60), x * splat(1.44269504f)), whole = nearest(power), rest = power - whole;
  constexpr float kFit[] = {0.0559178591f, 0.240247443f, 0.693121791f, 0.999999285f};
  Vec series = splat(0.00957010221f);
  CATLASS_UNROLL
  for (const float coefficient : kFit) series = fma(series, rest, splat(coefficient));
  return times_pow2(series, whole);
}

template <int Rows>
struct Int8AttentionTile {
  using D = Dot<8>;
  static constexpr int kPanels = smaller(2, Shapes::int8_panels(Shapes::kInt8Rows));

  template <int Panels>
  CATLASS_INLINE static void add_step(D::Sum (&sums)[Rows][Panels], const uint8_t* codes, int64_t panel_bytes,
                                      const int8_t* a, int64_t lda, const Int8Group* starts, bool is_first) {
    D::Weights weights[Panels];
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) weights[p] = D::weights(codes + p * panel_bytes, false);
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto four = D::activations(a + r * lda);
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p)
        sums[r][p] = is_first ? D::first(weights[p], four, starts[r]) : D::add(sums[r][p], weights[p], four);
    }
  }

  template <int Panels>
  CATLASS_INLINE void score(int first) {
    Accumulators<Rows, Panels> c;
    c.start(nullptr, 0, false);
    const uint8_t* codes = keys.keys + first * keys.width;
    for (int64_t group = 0; group < keys.groups; ++group) {
      const Int8Group* a = job.queries + group * Rows;
      D::Sum sums[Rows][Panels];
      CATLASS_UNROLL
      for (int k = 0; k < kCacheBlock; k += 4, codes += kVectorBytes)
        add_step(sums, codes, kLanes * keys.width, a->codes + k, sizeof *a, a, k == 0);
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const Vec scales = load(keys.key_scales + group * kKeyBlock + first + p * kLanes);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          c.at[r][p] = fma(D::total(sums[r][p], a[r]), scales * splat(a[r].scale), c.at[r][p]);
      }
    }
    c.finish(weights[0] + first, kKeyBlock);
  }

  // Turns the scores into weights. Unseen keys get so little that it changes no sum and no code.
  CATLASS_INLINE void soften() {
    for (int r = 0; r < Rows; ++r) {
      for (int i = begin; job.softcap > 0 && i < end; i += kLanes)
        store(weights[r] + i, splat(job.softcap) * tanh(load(weights[r] + i) / splat(job.softcap)));
      for (int64_t i = begin; i < smaller(job.seen[r].begin, end); ++i) weights[r][i] = -__builtin_inff();
      for (int64_t i = end - 1; i >= begin && i >= job.seen[r].end; --i) weights[r][i] = -__builtin_inff();
    }
    Vec highest[Rows], totals[Rows], tops[Rows];
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) highest[r] = splat(-kFloatMax), totals[r] = tops[r] = splat(0);
    for (int i = begin; i < end; i += kLanes) {
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) highest[r] = max(load(weights[r] + i), highest[r]);
    }
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) highest[r] = splat(states[r].largest = max_lanes(highest[r]));
    for (int i = begin; i < end; i += kLanes) {
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec weight = rough_exp(load(weights[r] + i) - highest[r]);
        store(weights[r] + i, weight);
        totals[r] = totals[r] + weight;
        tops[r] = max(weight * load(keys.top_scales + i), tops[r]);
      }
    }
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      states[r].total = sum_lanes(totals[r]);
      steps[r] = max_lanes(tops[r]) * (0.5f / kMiddleWeight);
    }
  }

  CATLASS_INLINE void round_weights(int64_t group) {
    Vec sums[Rows], ratios[Rows];
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r] = splat(0), ratios[r] = splat(1 / steps[r]);
    for (int i = begin; i < end; i += kLanes) {
      const Vec scales = load(keys.value_scales + group * kKeyBlock + i);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        // Adding so large a number rounds, and `max` turns a NaN into a code.
        constexpr float kWhole = 1.5f * (1 << 23);
        const Vec raised = fma(load(weights[r] + i) * scales, ratios[r], splat(kWhole - kMiddleWeight));
        const Vec code = max(raised - splat(kWhole), splat(-kMiddleWeight));
        round_to_int8(codes[r] + i, code);
        sums[r] = sums[r] + code;
      }
    }
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) starts[r].start[1] = -128 * static_cast<int32_t>(sum_lanes(sums[r]));
  }

  CATLASS_INLINE void weigh_values(int64_t d) {
    D::Sum sums[Rows][kPanels];
    const uint8_t* values = keys.values + (begin * keys.width + 4 * d);
    add_step(sums, values, kVectorBytes, codes[0] + begin, kKeyBlock, starts, true);
    for (int i = begin + 4; i < end; i += 4)
      add_step(sums, values += 4 * keys.width, kVectorBytes, codes[0] + i, kKeyBlock, starts, false);
    CATLASS_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const float* before = keys.value_sums + d + p * kLanes;
      const Vec middles =
          load(before + end / kLanes * keys.width) - load(before + begin / kLanes * keys.width);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r)
        store(job.scratch + r * keys.width + d + p * kLanes,
              (D::total(sums[r][p], starts[r]) + middles) * splat(steps[r]));
    }
  }

  [[gnu::noinline]] void run() {
    int first = begin;
    for (; first + kPanels * kLanes <= end; first += kPanels * kLanes) score<kPanels>(first);
    if (first < end) score<1>(first);
    soften();
    for (int64_t group = 0; group < keys.groups; ++group) {
      round_weights(group);
      for (int d = 0; d < kCacheBlock; d += kPanels * kLanes) weigh_values(group * kCacheBlock + d);
    }
    for (int r = 0; r < Rows; ++r) {
      if (job.seen[r].begin < job.seen[r].end)
        merge(job.states[r], job.values + r * job.value_stride, states[r], job.scratch + r * keys.width,
              job.value_stride);
    }
  }

  Int8AttentionTile(const Int8Attention& given)
      : job(given),
        keys(*given.keys),
        begin(static_cast<int>(given.any.begin / kLanes * kLanes)),
        end(static_cast<int>((given.any.end + kLanes - 1) / kLanes * kLanes)) {}

  const Int8Attention job;
  const Int8Keys keys;
  const int begin, end;
  alignas(64) float weights[Rows][kKeyBlock];
  alignas(64) int8_t codes[Rows][kKeyBlock];
  Int8Group starts[Rows];  // of these, only `start` counts
  SoftmaxState states[Rows];
  float steps[Rows];  // what one code of a weight stands for
};

template <int Rows = Shapes::kInt8Rows>
void int8_attention(const Int8Attention& job) {
  if (job.rows == Rows) return Int8AttentionTile<Rows>(job).run();
  if constexpr (Rows > 1) int8_attention<Rows - 1>(job);
}
