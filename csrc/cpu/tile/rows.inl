// Microkernels that work along one row.

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_until(to, to_type, i, count, load_until(from, from_type, i, count));
  }
}

void quantize(const void* x, DType type, int64_t count, int group, Int8Group* out, int64_t stride) {
  // Below this 127 / largest would overflow; such a group counts as zeros.
  constexpr float kTiny = 1e-36f;
  const Vec zero = splat(0);
  for (int64_t first = 0; first < count; first += group, out += stride) {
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

void norm(const NormRow& row) {
  const int64_t width = row.width;
  float* kept = row.scratch;
  Vec total = splat(0), squares = splat(0);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = load_until(row.x, row.type, i, width);
    if (row.residual) value = value + load_until(row.residual, row.type, i, width);
    if (row.input_bias) value = value + load_until(row.input_bias, row.type, i, width);
    if (row.sum) store_until(row.sum, row.type, i, width, value);
    store(kept + i, value);
    total = total + value;
    squares = fma(value, value, squares);
  }
  const float mean = row.centered ? sum_lanes(total) / static_cast<float>(width) : 0.0f;
  if (row.centered) {
    // A second pass, since mean(x^2) - mean(x)^2 cancels when the mean is large.
    for (int64_t i = width; i % kLanes != 0; ++i) kept[i] = mean;
    squares = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec value = load(kept + i) - splat(mean);
      store(kept + i, value);
      squares = fma(value, value, squares);
    }
  }
  const float factor = 1.0f / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + row.epsilon);
  if (row.mean) *row.mean = mean;
  if (row.inverse_deviation) *row.inverse_deviation = factor;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec value = load(kept + i) * splat(factor) * load_until(row.weight, row.weight_type, i, width);
    if (row.bias) value = value + load_until(row.bias, row.weight_type, i, width);
    store_until(row.y, row.type, i, width, value);
  }
}
