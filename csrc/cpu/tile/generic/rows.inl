// Microkernels that work along one row.

CATLASS_INLINE void convert_typed(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_until(to, to_type, i, count, load_until(from, from_type, i, count));
  }
}

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  // The usual cases get loops without tests of the types.
  constexpr DType kWide = DType::kFloat32, kHalf = DType::kFloat16;
  if (from_type == kHalf && to_type == kWide) return convert_typed(from, kHalf, to, kWide, count);
  if (from_type == kWide && to_type == kWide) return convert_typed(from, kWide, to, kWide, count);
  convert_typed(from, from_type, to, to_type, count);
}

void gather_rows(const void* from, DType type, const int64_t* starts, int64_t rows, int64_t columns,
                 float* out) {
  with_float_type(type, [=]<DType Type>() mutable {
    // The rows lie too far apart for the hardware to fetch them ahead.
    constexpr int kAhead = 8;
    for (int64_t i = 0; i < rows; ++i, out += kStrip) {
      const int64_t start = starts[i], later = starts[smaller(i + kAhead, rows - 1)];
      for (int64_t j = 0; j < columns; j += kLanes) {
        __builtin_prefetch(static_cast<const char*>(from) + (later + j) * float_bytes(Type));
        store(out + j, load_until(from, Type, start + j, start + columns));
      }
    }
  });
}

float largest_magnitude(const void* x, DType type, int64_t count) {
  const Vec zero = splat(0);
  Vec highest = zero, nans = zero;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = load_until(x, type, i, count), size = max(zero - value, value);
    highest = max(size, highest);
    nans = nans + min(zero, size);
  }
  return max_lanes(highest) + sum_lanes(nans);
}

float dot(const float* a, const void* b, DType b_type, int64_t count) {
  const auto add = [&](int64_t i, Vec sum) {
    return fma(load_until(a, DType::kFloat32, i, count), load_until(b, b_type, i, count), sum);
  };
  Vec even = splat(0), odd = splat(0);
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    even = add(i, even);
    if (i + kLanes < count) odd = add(i + kLanes, odd);
  }
  return sum_lanes(even + odd);
}

void add_scaled_row(const void* x, DType type, float factor, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec sum =
        fma(load_until(x, type, i, count), splat(factor), load_until(sums, DType::kFloat32, i, count));
    store_until(sums, DType::kFloat32, i, count, sum);
  }
}

float quantize_row(const void* x, DType type, const float* smooth, int64_t count, int8_t* codes) {
  const auto at = [&](int64_t i) {
    const Vec value = load_until(x, type, i, count);
    return smooth ? value * load_until(smooth, DType::kFloat32, i, count) : value;
  };
  const Vec zero = splat(0);
  Vec highest = zero, poison = zero;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec value = at(i);
    highest = max(max(value, zero - value), highest);
    poison = poison + value * zero;
  }
  const float largest = max_lanes(highest) + sum_lanes(poison);
  const float ratio = largest >= kTiny ? 127.0f / largest : 0.0f;
  for (int64_t i = 0; i < count; i += kLanes)
    round_to_int8(codes + i, ratio > 0 ? at(i) * splat(ratio) : zero);
  return ratio > 0 ? 1.0f / ratio : largest * 0.0f;
}

void quantize(const void* x, DType type, int64_t count, int group, Int8Group* out, int64_t stride) {
  const Vec zero = splat(0);
  for (int64_t first = 0; first < count; first += group, out += stride) {
    // The rows were written by other cores, or are too many for the L2 cache.
    const char* ahead = static_cast<const char*>(x) + first * float_bytes(type) + kPageBytes;
    __builtin_prefetch(ahead);
    __builtin_prefetch(ahead + kVectorBytes);
    const Vec low = load_until(x, type, first, count);
    const Vec high = group == 32 ? load_until(x, type, first + kLanes, count) : zero;
    const float largest = max_lanes(max(max(low, zero - low), max(high, zero - high)));
    const float ratio = largest >= kTiny ? 127.0f / largest : 0.0f;
    const Vec low_codes = nearest(low * splat(ratio));
    const Vec high_codes = nearest(high * splat(ratio));
    // An infinity or a NaN makes its code, and so the sum, NaN whatever the ratio is.
    const float sum = sum_lanes(low_codes + high_codes);
    const bool finite = sum == sum;
    round_to_int8(out->codes, finite ? low_codes : zero);
    round_to_int8(out->codes + kLanes, finite ? high_codes : zero);
    out->scale = !finite ? sum : ratio > 0 ? 1.0f / ratio : 0.0f;
    out->sum = sum;
    const int32_t whole = finite ? static_cast<int32_t>(sum) : 0;
    out->start[0] = -8 * whole;
    out->start[1] = -128 * whole;
  }
}

// The sum over a row of term(vector), in two chains that hide the latency of the additions.
template <class Term>
CATLASS_INLINE float sum_row(const float* row, int64_t width, Term term) {
  Vec even = splat(0), odd = splat(0);
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    even = even + term(load(row + i));
    odd = odd + term(load(row + i + kLanes));
  }
  alignas(64) float rest[2 * kLanes] = {};
  for (int64_t j = i; j < width; j += kLanes)
    store_until(rest, DType::kFloat32, j - i, width - i, term(load_until(row, DType::kFloat32, j, width)));
  return sum_lanes((even + load(rest)) + (odd + load(rest + kLanes)));
}

CATLASS_INLINE void norm_typed(const NormRow row, DType type, DType weight_type) {
  const int64_t width = row.width;
  const float* values = static_cast<const float*>(row.x);
  if (type != DType::kFloat32 || row.residual || row.input_bias || row.sum) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec value = load_until(row.x, type, i, width);
      if (row.residual) value = value + load_until(row.residual, type, i, width);
      if (row.input_bias) value = value + load_until(row.input_bias, type, i, width);
      if (row.sum) store_until(row.sum, type, i, width, value);
      store(row.scratch + i, value);
    }
    values = row.scratch;
  }
  // Two passes, since mean(x^2) - mean(x)^2 cancels when the mean is large.
  const float count = static_cast<float>(width);
  const float mean = row.centered ? sum_row(values, width, [](Vec x) { return x; }) / count : 0.0f;
  const Vec means = splat(mean);
  const float squares = sum_row(values, width, [means](Vec x) { return (x - means) * (x - means); });
  const float factor = 1.0f / __builtin_sqrtf(squares / count + row.epsilon);
  if (row.mean) *row.mean = mean;
  if (row.inverse_deviation) *row.inverse_deviation = factor;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = (load_until(values, DType::kFloat32, i, width) - means) * splat(factor) *
                load_until(row.weight, weight_type, i, width);
    if (row.bias) value = value + load_until(row.bias, weight_type, i, width);
    store_until(row.y, type, i, width, value);
  }
}

void norm(const NormRow& row) {
  if (row.type == DType::kFloat32 && row.weight_type == DType::kFloat32)
    return norm_typed(row, DType::kFloat32, DType::kFloat32);
  norm_typed(row, row.type, row.weight_type);
}

void mix_rows(const RowMix& given) {
  const RowMix mix = given;
  for (int64_t next = 0; next < mix.width; next += kLanes) {
    // The last vector overlaps the one before it.
    const int64_t j = smaller(next, mix.width - kLanes);
    Vec rows[RowMix::kMostRows];
    CATLASS_UNROLL
    for (int i = 0; i < RowMix::kMostRows; ++i)
      rows[i] = mix.from[i] ? load_as(mix.from[i], mix.from_type, j) : splat(0);
    for (int o = 0; o < mix.outputs; ++o) {
      Vec sum = splat(mix.bias);
      CATLASS_UNROLL
      for (int i = 0; i < RowMix::kMostRows; ++i) {
        if (i < mix.inputs) sum = fma(splat(mix.matrix[o * mix.inputs + i]), rows[i], sum);
      }
      store_as(mix.to[o], mix.to_type, j, sum);
    }
  }
}
