// Products with quantized panels.

// With `Streams`, one row reads that many panels from memory side by side.
template <int Bits, int Streams = 0, class D = Dot<Bits>>
struct Int8Tile {
  static constexpr bool kIsE2m1 = std::is_same_v<D, E2m1Dot>;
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
      } else if (product.prefetches) {
        b.template prefetch<Panels>();
      }
      typename D::Sum sums[Rows][Panels];
      add_half<0>(sums, a, b);
      if (b.format.group == 32) add_half<16>(sums, a, b);
      if (!kIsE2m1 && b.format.shifted) {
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
      const Vec scales = kIsE2m1 ? b.scales_times(p, 0.5f) : b.scales(p);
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

template <int Bits, class D = Dot<Bits>>
CATLASS_INLINE void cover_int8(const Int8Product& product) {
  if constexpr (Shapes::kRowStreams > 1) {
    if (product.streams) return cover<Int8Tile<Bits, Shapes::kRowStreams, D>, 1>(product, product.b.panels);
  }
  cover<Int8Tile<Bits, 0, D>, Shapes::kInt8Rows>(product, product.b.panels);
}

void int8_product(const Int8Product& product) {
  if (product.b.format.is_e2m1) return cover_int8<4, E2m1Dot>(product);
  product.b.format.bits == 4 ? cover_int8<4>(product) : cover_int8<8>(product);
}

// What a format's Decoding may call. Each function gives 16 floats.
struct Lanes {
  // Field number `index` of each 32-bit lane of a vector, as a number.
  template <int Bits>
  CATLASS_INLINE static Vec field(const uint8_t* vector, int index) {
    return decode<Bits>(vector, index);
  }
  CATLASS_INLINE static Vec e2m1_field(const uint8_t* vector, int index) {
    return decode_e2m1(vector, index);
  }
  CATLASS_INLINE static Vec e4m3_over_256(const uint8_t* bytes) { return load_e4m3_over_256(bytes); }
  CATLASS_INLINE static Vec e5m2(const uint8_t* bytes) { return load_e5m2(bytes); }
  // table[code] for each lane. This serves any format, but slowly.
  CATLASS_INLINE static Vec look_up(const float* table, Vec codes) {
    alignas(64) float lanes[kLanes];
    store(lanes, codes);
    for (float& lane : lanes) lane = table[static_cast<int>(lane)];
    return load(lanes);
  }
};

// Reads a panel's codes as floats.
template <class Decoding>
struct Decoder {
  static constexpr int Bits = Decoding::kBits, kInVector = 32 / Bits;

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
        scales[p] = Decoding::kIsInteger ? b.scales(p) : b.scales_times(p, Decoding::kLevelFactor);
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
    const Vec levels = Decoding::template levels<Lanes>(codes, i);
    return Decoding::kIsInteger ? fma(levels, scale, offset) : levels * scale;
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
  AllFormats::with_decoding</*IsRotated=*/false>(format.index,
                                                 [&]<class Decoding>(Decoding) { use(Decoder<Decoding>{}); });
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
