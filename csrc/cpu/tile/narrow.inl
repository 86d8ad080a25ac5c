// Products with strips of 8-bit and 4-bit floats, or of int8 with a float scale, and quantizing to such
// floats.

CATLASS_INLINE Vec round_to(DType type, Vec value) {
  alignas(64) float stored[kLanes];
  store_as(stored, type, 0, value);
  return load_as(stored, type, 0);
}

// Calls use(k, weights) for each k of the run, counted from its start, with that row of `Panels` panels.
template <DType Type, bool Affine, int Panels, class Use>
CATLASS_INLINE void decode_narrow(const NarrowRun run, int panel, Use use) {
  constexpr bool kNibbles = Type == DType::kFloat4E2M1;
  constexpr int kAtOnce = kNibbles ? 8 : 1, kBytes = kNibbles ? 4 * kStrip : kStrip;
  const uint8_t* codes = run.codes + run.first / kAtOnce * kBytes + panel * kBytes / kStripPanels;
  for (int64_t k = 0; k < run.depth;) {
    Vec scales[Panels], offsets[Panels];
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const int64_t column = (panel + p) * kLanes, block = Affine ? 0 : (run.first + k) / kMxBlock;
      scales[p] = run.scales ? load_as(run.scales, run.scale_type, block * kStrip + column) : splat(1);
      if constexpr (Type == DType::kFloat8E4M3 && !Affine) scales[p] = scales[p] * splat(256);
      if constexpr (Affine) offsets[p] = load(run.offsets + column);
    }
    for (const int64_t end = k + kMxBlock; k < end; codes += kBytes) {
      CATLASS_UNROLL
      for (int line = 0; line < kBytes; line += kVectorBytes) __builtin_prefetch(codes + line + 4096);
      CATLASS_UNROLL
      for (int i = 0; i < kAtOnce; ++i, ++k) {
        Vec weights[Panels];
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) {
          Vec value;
          if constexpr (kNibbles) value = decode_e2m1(codes + p * kVectorBytes, i);
          if constexpr (Type == DType::kFloat8E5M2) value = load_e5m2(codes + p * kLanes);
          if constexpr (Type == DType::kFloat8E4M3) value = load_e4m3_over_256(codes + p * kLanes);
          if constexpr (Type == DType::kInt8) value = load_int8(codes + p * kLanes);
          if constexpr (Type == DType::kFloat8E4M3 && Affine) value = value * splat(256);
          weights[p] = Affine ? round_to(run.rounding, (value + offsets[p]) * scales[p]) : value * scales[p];
        }
        use(k, weights);
      }
    }
  }
}

template <DType Type, bool Affine>
struct NarrowTile {
  static constexpr int panels(int rows) { return rows == 1 ? Shapes::kNarrowPanels : Shapes::kDecodePanels; }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const NarrowProduct& product, int panel) {
    Accumulators<Rows, Panels> c;
    c.start(product.c + panel * kLanes, kStrip, true);
    decode_narrow<Type, Affine, Panels>(
        product.b, panel, [&, a = product.a, lda = product.lda](int64_t k, const Vec(&weights)[Panels]) {
          c.add(a + k, lda, weights);
        });
    c.finish(product.c + panel * kLanes, kStrip);
  }

  static void widen(const NarrowRun& run, float* out) {
    constexpr int kPanels = Shapes::kNarrowPanels;
    for (int panel = 0; panel < kStripPanels; panel += kPanels) {
      decode_narrow<Type, Affine, kPanels>(run, panel, [=](int64_t k, const Vec(&weights)[kPanels]) {
        CATLASS_UNROLL
        for (int p = 0; p < kPanels; ++p) store(out + k * kStrip + (panel + p) * kLanes, weights[p]);
      });
    }
  }
};

template <class Use>
CATLASS_INLINE void with_narrow_tile(const NarrowRun& run, Use use) {
  switch (run.type) {
    case DType::kFloat8E4M3:
      return run.offsets ? use(NarrowTile<DType::kFloat8E4M3, true>{})
                         : use(NarrowTile<DType::kFloat8E4M3, false>{});
    case DType::kFloat8E5M2:
      return run.offsets ? use(NarrowTile<DType::kFloat8E5M2, true>{})
                         : use(NarrowTile<DType::kFloat8E5M2, false>{});
    case DType::kFloat4E2M1:
      return use(NarrowTile<DType::kFloat4E2M1, false>{});
    default:
      return use(NarrowTile<DType::kInt8, true>{});
  }
}

void narrow_product(const NarrowProduct& product) {
  with_narrow_tile(product.b,
                   [&]<class Tile>(Tile) { cover<Tile, Shapes::kDecodeRows>(product, kStripPanels); });
}

void widen_strip(const NarrowRun& run, float* out) {
  with_narrow_tile(run, [&]<class Tile>(Tile) { Tile::widen(run, out); });
}

void widen_codes(const uint8_t* codes, DType type, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    if (type == DType::kFloat8E5M2) {
      store(out + i, load_e5m2(codes + i));
    } else if (type == DType::kInt8) {
      store(out + i, load_int8(codes + i));
    } else {
      store(out + i, load_e4m3_over_256(codes + i) * splat(256));
    }
  }
  if (type != DType::kFloat8E4M3) return;
  for (int64_t i = 0; i < count; ++i) out[i] = (codes[i] & 0x7f) == 0x7f ? __builtin_nanf("") : out[i];
}

void narrow_codes(const float* __restrict x, float divisor, DType type, int64_t count,
                  uint8_t* __restrict codes) {
  const NarrowFormat format = narrow_format(type);
  for (int64_t i = 0; i < count; ++i) codes[i] = narrow(x[i] / divisor, format);
}
