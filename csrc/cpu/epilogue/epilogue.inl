// Bias, activation, gate, residual and store, applied to a tile while it is in cache.
// Built for each instruction set by tile/generic/all.inl.

// max(x, 0) less the normal distribution's tail. The polynomial is a fit of erfc(z) * exp(z * z) / t, to
// 1e-7.
CATLASS_INLINE Vec gelu_erf(Vec x) {
  const Vec size = min(max(x, splat(0) - x), splat(20));
  const Vec t = splat(1) / fma(size, splat(0.4f * 0.70710678f), splat(1));
  constexpr float kFit[] = {-0.168098435f, 0.140170798f, 0.0252837781f, 0.121804878f,
                            0.176084131f,  0.206143513f, 0.225873217f,  0.225665987f};
  Vec series = splat(0.0470722206f);
  CATLASS_UNROLL
  for (const float coefficient : kFit) series = fma(series, t, splat(coefficient));
  const Vec half = size * splat(-0.5f);
  return fma(half * t * series, exp(half * size), max(splat(0), x));
}

// The same to 0.0002, in a third of the instructions. The polynomial is a fit of the normal distribution's
// integral between -4 and 4, where it reaches 0 and 1.
CATLASS_INLINE Vec rough_gelu_erf(Vec x) {
  const Vec raised = max(splat(-4), x);
  const Vec clamped = min(splat(4), raised);
  const Vec square = clamped * clamped;
  constexpr float kFit[] = {1.02324321e-07f, -3.61277094e-06f, 7.4314355e-05f, -0.00100289991f,
                            0.0094927957f,   -0.0658671596f,   0.398662116f};
  Vec series = splat(-1.26951614e-09f);
  CATLASS_UNROLL
  for (const float coefficient : kFit) series = fma(series, square, splat(coefficient));
  return raised * fma(series, clamped, splat(0.5f));
}

// SiLU and the GELU with tanh are both x * sigmoid(argument).
CATLASS_INLINE Vec silu_argument(Vec x) { return x; }
CATLASS_INLINE Vec gelu_argument(Vec x) { return splat(1.59576912f) * fma(splat(0.044715f) * x * x, x, x); }

CATLASS_INLINE Vec swiglu(const ClampedSwiGlu& form, Vec gate, Vec up) {
  const Vec limit = splat(form.limit), capped = min(limit, gate);
  return times_sigmoid(capped, capped * splat(form.alpha)) *
         (min(limit, max(splat(0) - limit, up)) + splat(form.beta));
}

CATLASS_INLINE Vec activate(Activation activation, float slope, Vec x) {
  switch (activation) {
    case Activation::kRelu:
      return max(splat(0), x);
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return times_sigmoid(x, gelu_argument(x));
    case Activation::kGeluErf:
      return gelu_erf(x);
    case Activation::kLeakyRelu:
      return fma(min(splat(0), x), splat(slope), max(splat(0), x));
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kTanh:
      return tanh(x);
    default:
      return x;
  }
}

CATLASS_INLINE void store_codes(int8_t* y, int64_t count, Vec value) {
  // min and max return their second operand for a NaN, so each half is 0 then.
  int8_t codes[kLanes];
  round_to_int8(codes, min(max(value, splat(0)), splat(127)) + max(min(value, splat(0)), splat(-128)));
  __builtin_memcpy(y, codes, smaller(kLanes, count));
}

CATLASS_INLINE void apply_epilogue(const Epilogue e, DType z_type, DType bias_type, DType y_type) {
  for (int64_t row = 0; row < e.rows; ++row) {
    const int64_t z_row = row * e.ldz, y_row = row * e.ldy, z_end = z_row + e.columns,
                  y_end = y_row + e.columns;
    for (int64_t j = 0; j < e.columns; j += kLanes) {
      Vec value = load_until(e.z, z_type, z_row + j, z_end) * splat(e.alpha);
      if (e.c) value = fma(load_until(e.c, e.c_type, y_row + j, y_end), splat(e.beta), value);
      if (e.bias) value = value + load_until(e.bias, bias_type, j, e.columns);
      if (e.row_bias) value = value + splat(e.row_bias[row]);
      if (e.is_rough && e.activation == Activation::kGeluErf) {
        value = rough_gelu_erf(value);
      } else if (!e.clamped) {
        value = activate(e.activation, e.slope, value);
      }
      if (e.up) {
        Vec up = load_until(e.up, z_type, z_row + j, z_end);
        if (e.up_bias) up = up + load_until(e.up_bias, bias_type, j, e.columns);
        value = e.clamped ? swiglu(*e.clamped, value, up) : value * up;
      }
      if (e.out_scale) value = value * load_until(e.out_scale, DType::kFloat32, j, e.columns);
      if (e.residual) value = value + load_until(e.residual, y_type, y_row + j, y_end);
      if (y_type == DType::kInt8) {
        store_codes(static_cast<int8_t*>(e.y) + y_row + j, e.columns - j, value);
      } else {
        store_until(e.y, y_type, y_row + j, y_end, value);
      }
    }
  }
}

// Whole vectors of fp32 sums with few terms, as in nearly every model. The bits are the general loop's.
template <class Finish>
CATLASS_INLINE void apply_plainly(const Epilogue e, DType y_type, Finish finish) {
  for (int64_t row = 0; row < e.rows; ++row) {
    for (int64_t j = 0; j < e.columns; j += kLanes) {
      const int64_t z = row * e.ldz + j, y = row * e.ldy + j;
      store_as(e.y, y_type, y, finish(load_as(e.z, DType::kFloat32, z), z, y, j));
    }
  }
}

template <Vec (*function)(Vec)>
CATLASS_INLINE void apply_activation(const Epilogue& e) {
  constexpr DType kWide = DType::kFloat32;
  apply_plainly(e, kWide, [bias = e.bias, up = e.up](Vec x, int64_t z, int64_t, int64_t j) {
    const Vec activated = function(bias ? x + load_as(bias, kWide, j) : x);
    return up ? activated * load_as(up, kWide, z) : activated;
  });
}

// The same for x * sigmoid(argument(x)), from `row` on. It takes several rows together, since one exp alone
// would wait for its own steps, and then the rest one by one.
template <Vec (*argument)(Vec), int Rows = Shapes::kExpsTogether>
CATLASS_INLINE void apply_sigmoid(const Epilogue e, int64_t row = 0) {
  constexpr DType kWide = DType::kFloat32;
  for (; row + Rows <= e.rows; row += Rows) {
    for (int64_t j = 0; j < e.columns; j += kLanes) {
      Vec values[Rows];
      Vec arguments[Rows];
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        values[r] = load_as(e.z, kWide, (row + r) * e.ldz + j);
        if (e.bias) values[r] = values[r] + load_as(e.bias, kWide, j);
        arguments[r] = argument(values[r]);
      }
      times_sigmoid_of_each(values, arguments);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if (e.up) values[r] = values[r] * load_as(e.up, kWide, (row + r) * e.ldz + j);
        store_as(e.y, e.y_type, (row + r) * e.ldy + j, values[r]);
      }
    }
  }
  if constexpr (Rows > 1) apply_sigmoid<argument, 1>(e, row);
}

void epilogue(const Epilogue& e) {
  constexpr DType kWide = DType::kFloat32;
  if (e.z_type != kWide || ((e.bias || e.up_bias) && e.bias_type != kWide))
    return apply_epilogue(e, e.z_type, e.bias_type, e.y_type);
  if (e.alpha == 1 && !e.c && !e.clamped && !e.up_bias && !e.row_bias && !e.out_scale &&
      e.columns % kLanes == 0) {
    const void *up = e.up, *residual = e.residual, *bias = e.bias;
    if (e.y_type != DType::kInt8 && !residual) {
      if (e.activation == Activation::kSilu) return apply_sigmoid<silu_argument>(e);
      if (e.activation == Activation::kGelu) return apply_sigmoid<gelu_argument>(e);
    }
    if (e.y_type == kWide && e.activation == Activation::kGeluErf && !residual)
      return e.is_rough ? apply_activation<rough_gelu_erf>(e) : apply_activation<gelu_erf>(e);
    if (e.y_type != DType::kInt8 && e.activation == Activation::kNone && !up) {
      return apply_plainly(e, e.y_type, [=, type = e.y_type](Vec x, int64_t, int64_t y, int64_t j) {
        if (bias) x = x + load_as(bias, kWide, j);
        return residual ? x + load_as(residual, type, y) : x;
      });
    }
  }
  // The first call gets a loop without tests of the types.
  e.y_type == kWide ? apply_epilogue(e, kWide, kWide, kWide) : apply_epilogue(e, kWide, kWide, e.y_type);
}
