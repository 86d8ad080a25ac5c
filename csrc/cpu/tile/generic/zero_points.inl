// Codes with zero points, as onnxruntime's quantizers write them.

ValueRange value_range(const float* x, int64_t count) {
  // Several chains hide the latency of min and max.
  constexpr int kChains = 2;
  const Vec zero = splat(0);
  Vec lowest[kChains] = {zero, zero};
  Vec highest[kChains] = {zero, zero};
  Vec nans[kChains] = {zero, zero};
  for (int64_t i = 0; i < count; i += kChains * kLanes) {
    CATLASS_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Vec value = load_until(x, DType::kFloat32, i + chain * kLanes, count);
      lowest[chain] = min(value, lowest[chain]);
      highest[chain] = max(value, highest[chain]);
      nans[chain] = fma(value, zero, nans[chain]);
    }
  }
  return {-max_lanes(zero - min(lowest[0], lowest[1])), max_lanes(max(highest[0], highest[1])),
          sum_lanes(nans[0] + nans[1]) == 0};
}

void quantize_uint8(const float* x, int64_t count, float step, float zero_point, uint8_t* codes) {
  const auto write = [=](Vec value, uint8_t* to) {
    // The vector layer stores signed bytes, so the codes are made 128 lower, and their top bits then flipped.
    const Vec code = nearest(value / splat(step)) + splat(zero_point - 128);
    int8_t bytes __attribute__((vector_size(kLanes)));
    round_to_int8(reinterpret_cast<int8_t*>(&bytes), min(max(code, splat(-128)), splat(127)));
    bytes ^= -128;
    __builtin_memcpy(to, &bytes, kLanes);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(load(x + i), codes + i);
  if (i == count) return;
  uint8_t last[kLanes];
  write(load_until(x, DType::kFloat32, i, count), last);
  __builtin_memcpy(codes + i, last, count - i);
}

// Calls write(place in `out`, centred sums) for each row of the vector of columns at `j`. The integer steps
// are plain code, which the compiler vectorizes for each instruction set.
template <class Write>
CATLASS_INLINE void centre_columns(const ZeroPointSums& job, int64_t j, Write write) {
  uint32_t b_offsets[kLanes];
  uint32_t b_sums[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    b_offsets[i] = job.code_offset + job.b_zero[j + i];
    b_sums[i] = job.b_sums[j + i];
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    const int32_t* sums = job.sums + row * kStrip + j;
    const uint32_t row_sum = job.row_sums[row];
    const uint32_t a_zero = job.a_zero[row] - job.a_flip;
    write(row * job.ldo + j,
          [&](int i) { return static_cast<int32_t>(sums[i] - row_sum * b_offsets[i] - a_zero * b_sums[i]); });
  }
}

template <class Finish>
CATLASS_INLINE void centre_to_floats(const ZeroPointSums& job, int64_t j, Finish finish) {
  centre_columns(job, j, [&](int64_t place, auto centred) {
    alignas(64) float floats[kLanes];
    for (int i = 0; i < kLanes; ++i) floats[i] = static_cast<float>(centred(i));
    store(static_cast<float*>(job.out) + place, finish(load(floats)));
  });
}

void remove_zero_points(const ZeroPointSums& given) {
  const ZeroPointSums job = given;
  for (int64_t j = 0; j < job.columns; j += kLanes) {
    if (!job.b_scale) {
      centre_columns(job, j, [&](int64_t place, auto centred) {
        for (int i = 0; i < kLanes; ++i) static_cast<int32_t*>(job.out)[place + i] = centred(i);
      });
    } else if (!job.levels) {
      centre_to_floats(job, j, [scale = load(job.b_scale + j)](Vec sum) { return sum * scale; });
    } else {
      const Levels levels = *job.levels;
      centre_to_floats(job, j, [levels, scale = load(job.b_scale + j) / splat(levels.step)](Vec sum) {
        return min(splat(levels.highest), max(splat(levels.lowest), nearest(sum * scale))) *
               splat(levels.step);
      });
    }
  }
}
