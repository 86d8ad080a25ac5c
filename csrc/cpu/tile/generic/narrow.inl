// Products with strips of 8-bit and 4-bit floats, or of int8 with a float scale, and quantizing to such
// floats.

CATLASS_INLINE Vec round_to(DType type, Vec value) {
  alignas(64) float stored[kLanes];
  store_as(stored, type, 0, value);
  return load_as(stored, type, 0);
}

// Reads int8 as the formats' Decodings read fp8: a vector is four rows of 16.
struct Int8Decoding {
  static constexpr int kBits = 8;
  static constexpr float kLevelFactor = 1;

  template <class>
  CATLASS_INLINE static Vec levels(const uint8_t* vector, int i) {
    return load_int8(vector + kLanes * i);
  }
};

template <class Use>
CATLASS_INLINE void with_byte_decoding(DType type, Use use) {
  if (type == DType::kFloat8E4M3) return use(Fp8::Decoding());
  if (type == DType::kFloat8E5M2) return use(E5m2Decoding());
  use(Int8Decoding());
}

// Walks a strip block by block, `Panels` panels wide. With `Affine`, each column has an offset and a scale.
template <class Decoding, bool Affine, int Panels>
struct NarrowCursor {
  static constexpr bool kNibbles = Decoding::kBits == 4;
  // The k in one stored row of the strip, and that row's size.
  static constexpr int kAtOnce = kNibbles ? 8 : 1;
  static constexpr int kBytes = kNibbles ? 4 * kStrip : kStrip;

  const NarrowRun run;
  const int panel;
  const uint8_t* codes = run.codes + run.first / kAtOnce * kBytes + panel * kBytes / kStripPanels;

  // What the weights of the block at `k` must still be multiplied by.
  CATLASS_INLINE Vec scale(int64_t k, int p) const {
    if (Affine || !run.scales) return splat(Affine ? 1 : Decoding::kLevelFactor);
    return load_as(run.scales, run.scale_type, (run.first + k) / kMxBlock * kStrip + (panel + p) * kLanes) *
           splat(Decoding::kLevelFactor);
  }

  CATLASS_INLINE Vec weight(int p, int field, DType rounding, const Vec* offsets, const Vec* factors) const {
    const Vec value = kNibbles ? Decoding::template levels<Lanes>(codes + p * kVectorBytes, field)
                               : Decoding::template levels<Lanes>(codes, p);
    if constexpr (!Affine) return value;
    return round_to(rounding, (value * splat(Decoding::kLevelFactor) + offsets[p]) * factors[p]);
  }

  // Calls use(i, weights) for each of the next 32 k.
  template <class Use>
  CATLASS_INLINE void next_block(Use use) {
    // The usual rounding gets a loop without tests of the type.
    if (std::is_same_v<Decoding, Int8Decoding> && run.rounding == DType::kFloat16)
      return next_block(use, DType::kFloat16);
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

template <class Decoding, bool Affine>
struct NarrowTile {
  static constexpr int panels(int rows) { return rows == 1 ? Shapes::kNarrowPanels : Shapes::kDecodePanels; }

  // Scaling a block's sum, and not each weight, saves a third of the time.
  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const NarrowProduct& product, int panel) {
    NarrowCursor<Decoding, Affine, Panels> b = {product.b, panel};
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
      NarrowCursor<Decoding, Affine, kPanels> b = {run, panel};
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
  if (run.type == DType::kFloat4E2M1) return use(NarrowTile<Mxfp4::Decoding, false>{});
  with_byte_decoding(run.type, [&]<class Decoding>(Decoding) {
    // int8 always has offsets, so only fp8 needs a tile without them.
    if constexpr (!std::is_same_v<Decoding, Int8Decoding>) {
      if (!run.offsets) return use(NarrowTile<Decoding, false>{});
    }
    use(NarrowTile<Decoding, true>{});
  });
}

void narrow_product(const NarrowProduct& product) {
  with_narrow_tile(product.b,
                   [&]<class Tile>(Tile) { cover<Tile, Shapes::kDecodeRows>(product, kStripPanels); });
}

void widen_strip(const NarrowRun& run, float* out) {
  with_narrow_tile(run, [&]<class Tile>(Tile) { Tile::widen(run, out); });
}

void widen_codes(const uint8_t* codes, DType type, int64_t count, float* out) {
  with_byte_decoding(type, [=]<class Decoding>(Decoding) {
    for (int64_t i = 0; i < count; i += kLanes)
      store(out + i, Decoding::template levels<Lanes>(codes + i, 0) * splat(Decoding::kLevelFactor));
  });
  if (type != DType::kFloat8E4M3) return;
  for (int64_t i = 0; i < count; ++i) out[i] = Fp8::is_nan(codes[i]) ? __builtin_nanf("") : out[i];
}

void narrow_codes(const float* __restrict x, float divisor, DType type, int64_t count,
                  uint8_t* __restrict codes) {
  const NarrowFormat format = narrow_format(type);
  for (int64_t i = 0; i < count; ++i) codes[i] = narrow(x[i] / divisor, format);
}
