// Products with strips of 8-bit and 4-bit floats, or of int8 with a float scale, and quantizing to such
// floats.

CATLASS_INLINE Vec round_to(DType type, Vec value) {
  alignas(64) float stored[kLanes];
  store_as(stored, type, 0, value);
  return load_as(stored, type, 0);
}

// Walks a strip block by block, `Panels` panels wide.
template <DType Type, bool Affine, int Panels>
struct NarrowCursor {
  static constexpr bool kNibbles = Type == DType::kFloat4E2M1;
  static constexpr int kAtOnce = kNibbles ? 8 : 1, kBytes = kNibbles ? 4 * kStrip : kStrip;
  static constexpr float kRestore = Type == DType::kFloat8E4M3 ? 256 : 1;

  const NarrowRun run;
  const int panel;
  const uint8_t* codes = run.codes + run.first / kAtOnce * kBytes + panel * kBytes / kStripPanels;

  // What the weights of the block at `k` must still be multiplied by.
  CATLASS_INLINE Vec scale(int64_t k, int p) const {
    if (Affine || !run.scales) return splat(Affine ? 1 : kRestore);
    return load_as(run.scales, run.scale_type, (run.first + k) / kMxBlock * kStrip + (panel + p) * kLanes) *
           splat(kRestore);
  }

  CATLASS_INLINE Vec weight(int p, int field, DType rounding, const Vec* offsets, const Vec* factors) const {
    Vec value;
    if constexpr (kNibbles) value = decode_e2m1(codes + p * kVectorBytes, field);
    if constexpr (Type == DType::kFloat8E5M2) value = load_e5m2(codes + p * kLanes);
    if constexpr (Type == DType::kFloat8E4M3) value = load_e4m3_over_256(codes + p * kLanes);
    if constexpr (Type == DType::kInt8) value = load_int8(codes + p * kLanes);
    if constexpr (!Affine) return value;
    return round_to(rounding, (value * splat(kRestore) + offsets[p]) * factors[p]);
  }

  // Calls use(i, weights) for each of the next 32 k.
  template <class Use>
  CATLASS_INLINE void next_block(Use use) {
    // The usual rounding gets a loop without tests of the type.
    if (Type == DType::kInt8 && run.rounding == DType::kFloat16) return next_block(use, DType::kFloat16);
    next_block(use, run.rounding);
  }

  template <class Use>
  CATLASS_INLINE void next_block(Use use, DType rounding) {
    Vec offsets[Panels] = {}, factors[Panels] = {};
    for (int p = 0; Affine && p < Panels; ++p) {
      offsets[p] = load(run.offsets + (panel + p) * kLanes);
      factors[p] = load(static_cast<const float*>(run.scales) + (panel + p) * kLanes);
    }
    for (int i = 0; i < kMxBlock; codes += kBytes) {
      CATLASS_UNROLL
      for (int line = 0; line < kBytes; line += kVectorBytes) __builtin_prefetch(codes + line + 4096);
      CATLASS_UNROLL
      for (int field = 0; field < kAtOnce; ++field, ++i) {
        Vec weights[Panels];
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) weights[p] = weight(p, field, rounding, offsets, factors);
        use(i, weights);
      }
    }
  }
};

template <DType Type, bool Affine>
struct NarrowTile {
  static constexpr int panels(int rows) { return rows == 1 ? Shapes::kNarrowPanels : Shapes::kDecodePanels; }

  // Scaling a block's sum, and not each weight, saves a third of the time.
  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const NarrowProduct& product, int panel) {
    NarrowCursor<Type, Affine, Panels> b = {product.b, panel};
    const int64_t lda = product.lda;
    for (int64_t k = 0; k < b.run.depth; k += kMxBlock) {
      Accumulators<Rows, Panels> block;
      block.start(nullptr, 0, false);
      b.next_block(
          [&, a = product.a + k](int i, const Vec(&weights)[Panels]) { block.add(a + i, lda, weights); });
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const Vec scale = b.scale(k, p);
        float* c = product.c + (panel + p) * kLanes;
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r)
          store(c + r * kStrip, fma(block.at[r][p], scale, load(c + r * kStrip)));
      }
    }
  }

  static void widen(const NarrowRun& run, float* out) {
    constexpr int kPanels = Shapes::kNarrowPanels;
    for (int panel = 0; panel < kStripPanels; panel += kPanels) {
      NarrowCursor<Type, Affine, kPanels> b = {run, panel};
      for (int64_t k = 0; k < run.depth; k += kMxBlock) {
        Vec scales[kPanels];
        CATLASS_UNROLL
        for (int p = 0; p < kPanels; ++p) scales[p] = b.scale(k, p);
        b.next_block([&](int i, const Vec(&weights)[kPanels]) {
          CATLASS_UNROLL
          for (int p = 0; p < kPanels; ++p)
            store(out + (k + i) * kStrip + (panel + p) * kLanes, weights[p] * scales[p]);
        });
      }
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
