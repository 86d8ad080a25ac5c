// Products with quantized panels.

// With `Streams`, one row reads that many panels from memory side by side.
template <int Bits, int Streams = 0>
struct Int8Tile {
  using D = Dot<Bits>;
  static constexpr int panels(int rows) { return Streams ? Streams : Shapes::int8_panels(rows); }

  // Adds the products of 16 k, from `First` on.
  template <int First, int Rows, int Panels>
  CATLASS_INLINE static void add_half(typename D::Sum (&sums)[Rows][Panels], const Int8Group* a,
                                      const PanelCursor<Bits>& b) {
    CATLASS_UNROLL
    for (int k = First; k < First + 16; k += 4) {
      typename D::Weights weights[Panels];
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const uint8_t* codes = b.codes + p * b.format.panel_bytes + k * Bits / 32 * kVectorBytes;
        weights[p] = D::weights(codes, /*high_nibbles=*/k % 8 != 0);
      }
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto four = D::activations(a[r].codes + k);
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) {
          sums[r][p] = k == 0 ? D::first(weights[p], four, a[r]) : D::add(sums[r][p], weights[p], four);
        }
      }
    }
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const Int8Product& product, int panel) {
    PanelCursor<Bits> b(product.b, panel);
    Accumulators<Rows, Panels> c;
    c.start(nullptr, 0, false);
    const Int8Group* a = product.a;
    for (const Int8Group* end = a + product.b.groups * Rows; a != end; a += Rows, b.next_group()) {
      if constexpr (Streams > 0) {
        b.template prefetch_streams<Panels>(product.b.data + (panel + 1) * b.format.panel_bytes);
      } else if (product.first_use) {
        b.template prefetch<Panels>();
      }
      typename D::Sum sums[Rows][Panels];
      add_half<0>(sums, a, b);
      if (b.format.group == 32) add_half<16>(sums, a, b);
      if (b.format.shifted) {
        add_scaled<true>(c, sums, a, b);
      } else {
        add_scaled<false>(c, sums, a, b);
      }
    }
    c.finish(product.c + panel * kLanes, product.ldc);
  }

  template <bool Shifted, int Rows, int Panels>
  CATLASS_INLINE static void add_scaled(Accumulators<Rows, Panels>& c,
                                        const typename D::Sum (&sums)[Rows][Panels], const Int8Group* a,
                                        const PanelCursor<Bits>& b) {
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const Vec scales = b.scales(p);
      const Vec shifts = Shifted ? b.shifts(p) : splat(0);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vec dot = D::total(sums[r][p], a[r]);
        if constexpr (Shifted) dot = fma(shifts, splat(a[r].sum), dot);
        c.at[r][p] = fma(dot, scales * splat(a[r].scale), c.at[r][p]);
      }
    }
  }
};

template <int Bits>
CATLASS_INLINE void cover_int8(const Int8Product& product) {
  if constexpr (Shapes::kRowStreams > 1) {
    if (product.rows == 1 && product.first_use)
      return cover<Int8Tile<Bits, Shapes::kRowStreams>, 1>(product, product.b.panels);
  }
  cover<Int8Tile<Bits>, Shapes::kInt8Rows>(product, product.b.panels);
}

void int8_product(const Int8Product& product) {
  product.b.format.bits == 4 ? cover_int8<4>(product) : cover_int8<8>(product);
}

// Reads the codes of one panel format as floats.
template <int Bits, bool Floats>
struct Decoder {
  static constexpr int kInVector = 32 / Bits;

  // Calls use(k, weights) for each k of the run, in order, with that row of `Panels` panels.
  template <int Panels, class Use>
  CATLASS_INLINE static void rows(const PanelRun& run, int panel, Use use) {
    PanelCursor<Bits> b(run, panel);
    int64_t k = 0;
    for (int64_t group = 0; group < run.groups; ++group, b.next_group()) {
      b.template prefetch<Panels>();
      Vec scales[Panels], offsets[Panels];
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        scales[p] = Floats && Bits == 8 ? b.scales(p) * splat(256) : b.scales(p);
        offsets[p] = ((b.format.shifted ? b.shifts(p) : splat(0)) - splat(1 << (Bits - 1))) * scales[p];
      }
      for (const uint8_t* codes = b.codes; codes != b.codes + b.group_bytes(); codes += kVectorBytes) {
        CATLASS_UNROLL
        for (int i = 0; i < kInVector; ++i, ++k) {
          Vec weights[Panels];
          CATLASS_UNROLL
          for (int p = 0; p < Panels; ++p)
            weights[p] = weight(codes + p * b.format.panel_bytes, i, scales[p], offsets[p]);
          use(k, weights);
        }
      }
    }
  }

  CATLASS_INLINE static Vec weight(const uint8_t* codes, int i, Vec scale, Vec offset) {
    const int field = Bits == 8 ? i : i % 4 * 2 + i / 4;
    if constexpr (!Floats) return fma(decode<Bits>(codes, field), scale, offset);
    if constexpr (Bits == 8) return load_e4m3_over_256(codes + i * kLanes) * scale;
    return decode_e2m1(codes, field) * scale;
  }

  static constexpr int panels(int rows) {
    return rows <= 3 ? Shapes::kDecodePanels : (Shapes::kDecodePanels + 1) / 2;
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const DecodeProduct& product, int panel) {
    Accumulators<Rows, Panels> c;
    c.start(nullptr, 0, false);
    rows<Panels>(product.b, panel,
                 [&](int64_t k, const Vec(&weights)[Panels]) { c.add(product.a + k, product.lda, weights); });
    c.finish(product.c + panel * kLanes, product.ldc);
  }
};

template <class Use>
CATLASS_INLINE void with_decoder(const PanelFormat& format, Use use) {
  if (format.element == DType::kFloat8E4M3) return use(Decoder<8, true>{});
  if (format.element == DType::kFloat4E2M1) return use(Decoder<4, true>{});
  return format.bits == 4 ? use(Decoder<4, false>{}) : use(Decoder<8, false>{});
}

void decode_product(const DecodeProduct& product) {
  with_decoder(product.b.format,
               [&]<class Tile>(Tile) { cover<Tile, Shapes::kDecodeRows>(product, product.b.panels); });
}

void widen(const PanelRun& run, float* out) {
  for (int panel = 0; panel < run.panels; ++panel, out += run.groups * run.format.group * kLanes) {
    const auto keep = [out](int64_t k, const Vec(&weights)[1]) { store(out + k * kLanes, weights[0]); };
    with_decoder(run.format, [&]<class Tile>(Tile) { Tile::template rows<1>(run, panel, keep); });
  }
}
