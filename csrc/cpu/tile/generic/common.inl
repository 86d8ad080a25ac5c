// What all microkernels share: typed and partial memory access, exp, and dispatch to a register tile.

#define CATLASS_UNROLL _Pragma("GCC unroll 16")

constexpr float kFloatMax = __FLT_MAX__;
// Below this 127 / largest would overflow; such elements count as zeros.
constexpr float kTiny = 1e-36f;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int float_bytes(DType type) { return type == DType::kFloat32 ? 4 : 2; }

CATLASS_INLINE Vec load_as(const void* data, DType type, int64_t index) {
  if (type == DType::kFloat32) return load(static_cast<const float*>(data) + index);
  const uint16_t* codes = static_cast<const uint16_t*>(data) + index;
  return type == DType::kFloat16 ? load_fp16(codes) : load_bf16(codes);
}

CATLASS_INLINE void store_as(void* data, DType type, int64_t index, Vec value) {
  if (type == DType::kFloat32) return store(static_cast<float*>(data) + index, value);
  uint16_t* codes = static_cast<uint16_t*>(data) + index;
  return type == DType::kFloat16 ? store_fp16(codes, value) : store_bf16(codes, value);
}

// Makes the type a template argument of `use`, so that each float type gets a loop without tests of the type.
template <class Use>
CATLASS_INLINE void with_float_type(DType type, Use use) {
  if (type == DType::kFloat32) return use.template operator()<DType::kFloat32>();
  if (type == DType::kFloat16) return use.template operator()<DType::kFloat16>();
  use.template operator()<DType::kBfloat16>();
}

[[gnu::noinline]] void pad_tail(const void* data, DType type, int64_t index, int64_t end, float* padded) {
  __builtin_memset(padded, 0, kLanes * sizeof(float));
  if (end <= index) return;
  const int bytes = float_bytes(type);
  __builtin_memcpy(padded, static_cast<const char*>(data) + index * bytes, (end - index) * bytes);
}

// The vector at `index`, with zeros from `end` on. Reads nothing past `end`.
CATLASS_INLINE Vec load_until(const void* data, DType type, int64_t index, int64_t end) {
  if (__builtin_expect(index + kLanes <= end, 1)) return load_as(data, type, index);
  alignas(64) float padded[kLanes];
  pad_tail(data, type, index, end, padded);
  return load_as(padded, type, 0);
}

CATLASS_INLINE void store_until(void* data, DType type, int64_t index, int64_t end, Vec value) {
  if (__builtin_expect(index + kLanes <= end, 1)) return store_as(data, type, index, value);
  alignas(64) float whole[kLanes];
  store_as(whole, type, 0, value);
  const int bytes = float_bytes(type);
  __builtin_memcpy(static_cast<char*>(data) + index * bytes, whole, (end - index) * bytes);
}

// Replaces each x <= 88 by exp(x) within 2 ulp; 0 below -87, and NaN for NaN, since min and max return their
// second operand when either is NaN. The vectors take each step together, since one alone would wait for the
// step before.
template <int Count>
CATLASS_INLINE void exp_of_each(Vec (&x)[Count]) {
  Vec n[Count];
  Vec r[Count];
  Vec series[Count];
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Vec clamped = max(splat(-87.0f), x[i]);
    n[i] = nearest(clamped * splat(1.44269504f));
    // ln 2 in two pieces, the first short enough for its product with n to be exact.
    r[i] = fma(n[i], splat(2.12194440e-4f), fma(n[i], splat(-0.693359375f), clamped));
    series[i] = splat(1.0f / 5040);
  }
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  CATLASS_UNROLL
  for (const float coefficient : kTaylor) {
    CATLASS_UNROLL
    for (int i = 0; i < Count; ++i) series[i] = fma(series[i], r[i], splat(coefficient));
  }
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = zero_below(times_pow2(series[i], n[i]), x[i], -87.0f);
}

// The same for one vector, capped at exp(88).
CATLASS_INLINE Vec exp(Vec x) {
  Vec one[] = {min(splat(88.0f), x)};
  exp_of_each(one);
  return one[0];
}

// Multiplies each x by the sigmoid of its argument.
template <int Count>
CATLASS_INLINE void times_sigmoid_of_each(Vec (&x)[Count], const Vec (&arguments)[Count]) {
  Vec powers[Count];
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) powers[i] = min(splat(88.0f), splat(0) - arguments[i]);
  exp_of_each(powers);
  CATLASS_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = x[i] / (splat(1) + powers[i]);
}

CATLASS_INLINE Vec times_sigmoid(Vec x, Vec argument) {
  Vec one[] = {x};
  times_sigmoid_of_each(one, {argument});
  return one[0];
}

// A series near 0, where 1 - 2 / (exp(2x) + 1) would cancel; the two are blended without a branch.
CATLASS_INLINE Vec tanh(Vec x) {
  const Vec far = splat(1) - splat(2) / (exp(x + x) + splat(1));
  const Vec small = min(splat(0.25f), max(splat(-0.25f), x));
  const Vec square = small * small;
  constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  Vec series = splat(62.0f / 2835);
  CATLASS_UNROLL
  for (const float coefficient : kTaylor) series = fma(series, square, splat(coefficient));
  const Vec is_far = zero_below(splat(1), x * x, 0.0625f);
  return fma(is_far, far, (splat(1) - is_far) * (series * small));
}

// Covers `panels` with Tile::run<Rows, Panels>, widest first.
template <class Tile, int Rows, int Panels, class Product>
CATLASS_INLINE void cover_panels(const Product& product, int panel, int panels) {
  for (; panel + Panels <= panels; panel += Panels) Tile::template run<Rows, Panels>(product, panel);
  if constexpr (Panels > 1) cover_panels<Tile, Rows, Panels / 2>(product, panel, panels);
}

// Picks the tile that is exactly as high as the product, so that no row is computed in vain.
template <class Tile, int Rows, class Product>
CATLASS_INLINE void cover(const Product& product, int panels) {
  if (product.rows == Rows) return cover_panels<Tile, Rows, Tile::panels(Rows)>(product, 0, panels);
  if constexpr (Rows > 1) cover<Tile, Rows - 1>(product, panels);
}

template <int Rows, int Panels>
struct Accumulators {
  Vec at[Rows][Panels];

  CATLASS_INLINE void start(const float* c, int64_t ldc, bool from_c) {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) at[r][p] = from_c ? load(c + r * ldc + p * kLanes) : splat(0);
    }
  }

  // Adds the outer product of one column of a and one row of b.
  CATLASS_INLINE void add(const float* a, int64_t lda, const Vec (&b)[Panels]) {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(a[r * lda]);
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) at[r][p] = fma(factor, b[p], at[r][p]);
    }
  }

  CATLASS_INLINE void finish(float* c, int64_t ldc) const {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) store(c + r * ldc + p * kLanes, at[r][p]);
    }
  }
};
