// Bias, activation, gate, residual and store, applied to a tile while it is in cache.
// Built for each instruction set by tile/all.inl.

CATLASS_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kRelu:
      return max(splat(0), x);
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return times_sigmoid(x, splat(1.59576912f) * fma(splat(0.044715f) * x * x, x, x));
    default:
      return x;
  }
}

CATLASS_INLINE void apply_epilogue(const Epilogue e, DType z_type, DType type) {
  for (int64_t row = 0; row < e.rows; ++row) {
    const int64_t z_row = row * e.ldz, y_row = row * e.ldy;
    for (int64_t j = 0; j < e.columns; j += kLanes) {
      Vec value = load_until(e.z, z_type, z_row + j, z_row + e.columns) * splat(e.alpha);
      if (e.bias) value = value + load_until(e.bias, type, j, e.columns);
      value = activate(e.activation, value);
      if (e.up) {
        Vec up = load_until(e.up, z_type, z_row + j, z_row + e.columns);
        if (e.up_bias) up = up + load_until(e.up_bias, type, j, e.columns);
        value = value * up;
      }
      if (e.residual) value = value + load_until(e.residual, type, y_row + j, y_row + e.columns);
      store_until(e.y, type, y_row + j, y_row + e.columns, value);
    }
  }
}

// Whole vectors of fp32 without biases, as in nearly every decoder. The bits are the general loop's.
template <class Finish>
CATLASS_INLINE void apply_plainly(const Epilogue e, Finish finish) {
  for (int64_t row = 0; row < e.rows; ++row) {
    for (int64_t j = 0; j < e.columns; j += kLanes) {
      const int64_t z = row * e.ldz + j, y = row * e.ldy + j;
      store_as(e.y, DType::kFloat32, y, finish(load_as(e.z, DType::kFloat32, z), z, y));
    }
  }
}

void epilogue(const Epilogue& e) {
  constexpr DType kWide = DType::kFloat32;
  if (e.z_type == kWide && e.type == kWide && e.alpha == 1 && !e.bias && !e.up_bias &&
      e.columns % kLanes == 0) {
    const void *up = e.up, *residual = e.residual;
    if (e.activation == Activation::kSilu && up && !residual)
      return apply_plainly(
          e, [up](Vec x, int64_t z, int64_t) { return times_sigmoid(x, x) * load_as(up, kWide, z); });
    if (e.activation == Activation::kNone && !up && residual)
      return apply_plainly(e,
                           [residual](Vec x, int64_t, int64_t y) { return x + load_as(residual, kWide, y); });
  }
  // The usual case gets a loop without tests of the types.
  if (e.z_type == DType::kFloat32 && e.type == DType::kFloat32) {
    return apply_epilogue(e, DType::kFloat32, DType::kFloat32);
  }
  apply_epilogue(e, e.z_type, e.type);
}

CATLASS_INLINE Vec activate(Activation activation, float slope, Vec x) {
  switch (activation) {
    case Activation::kLeakyRelu:
      return fma(min(splat(0), x), splat(slope), max(splat(0), x));
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kTanh:
      return tanh(x);
    default:
      return activate(activation, x);
  }
}

void finish_row(const OutputRow& given) {
  const OutputRow row = given;
  for (int64_t j = 0; j < row.columns; j += kLanes) {
    Vec value = load(row.z + j) * splat(row.alpha);
    if (row.c) value = fma(load_until(row.c, row.c_type, j, row.columns), splat(row.beta), value);
    if (row.bias) value = value + load_until(row.bias, DType::kFloat32, j, row.columns);
    value = activate(row.activation, row.slope, value + splat(row.row_bias));
    if (row.out_scale) value = value * load_until(row.out_scale, DType::kFloat32, j, row.columns);
    if (row.y_type != DType::kInt8) {
      store_until(row.y, row.y_type, j, row.columns, value);
      continue;
    }
    // min and max return their second operand for a NaN, so each half is 0 then.
    int8_t codes[kLanes];
    round_to_int8(codes, min(max(value, splat(0)), splat(127)) + max(min(value, splat(0)), splat(-128)));
    __builtin_memcpy(static_cast<int8_t*>(row.y) + j, codes, smaller(kLanes, row.columns - j));
  }
}

// Plain loops, which the compiler vectorizes for each instruction set.
void finish_integers(const IntegerRow& given) {
  const IntegerRow row = given;
  const auto whole = [&](int64_t j) {
    return static_cast<int32_t>(static_cast<uint32_t>(row.sums[j]) - row.row_sum * row.b_zero[j] -
                                row.a_zero * row.column_sums[j]);
  };
  if (row.whole) {
    for (int64_t j = 0; j < row.columns; ++j) row.whole[j] = whole(j);
    return;
  }
  for (int64_t j = 0; j < row.columns; ++j) {
    row.scaled[j] = static_cast<float>(whole(j)) * (row.a_scale * row.b_scale[j]) + row.bias[j];
  }
}

void scale_integers(const ScaledRow& given) {
  const ScaledRow row = given;
  for (int64_t j = 0; j < row.columns; j += kLanes) {
    alignas(64) float whole[kLanes];
    for (int i = 0; i < kLanes; ++i)
      whole[i] =
          static_cast<float>(static_cast<int32_t>(static_cast<uint32_t>(row.sums[j + i]) - row.excess));
    const Vec scaled = load(whole) * load(row.b_scale + j) * splat(row.a_scale);
    // GCC 12 for AVX-512 turns a choice between the two sums into a mask of one lane.
    if (!row.accumulate) store(row.out + j, splat(0));
    store(row.out + j, load(row.out + j) + scaled);
  }
}
