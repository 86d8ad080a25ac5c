// Products with float operands.

template <DType Type, bool PrefetchesA = false, bool ListsRows = false>
struct DenseTile {
  static constexpr int panels(int rows) { return Shapes::dense_panels(rows); }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const DenseProduct& product, int panel) {
    constexpr int kBytes = float_bytes(Type);
    const int64_t panel_bytes = product.panel_stride * kBytes;
    const int64_t k_bytes = product.k_stride * kBytes;
    const int64_t lda = product.lda;
    const int64_t prefetch = product.prefetch;
    const char* b = static_cast<const char*>(product.b) + panel * panel_bytes;
    const float* next_a = product.next_a;
    const int64_t* starts = product.row_starts;
    float* out = product.c + panel * kLanes;
    Accumulators<Rows, Panels> c;
    c.start(out, product.ldc, product.accumulate);
    for (const float *a = product.a, *end = a + product.depth; a != end; ++a, b += k_bytes) {
      if constexpr (ListsRows)
        b = static_cast<const char*>(product.b) + panel * panel_bytes + *starts++ * kBytes;
      Vec row[Panels];
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) row[p] = load_as(b + p * panel_bytes, Type, 0);
      if constexpr (PrefetchesA) {
        __builtin_prefetch(next_a, 0, 2);
        next_a += Rows;
      } else if (!ListsRows && prefetch) {
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) {
          // Two adjacent panels of 16 bits share a cache line.
          if (p % 2 == 0 || panel_bytes >= kVectorBytes)
            __builtin_prefetch(b + p * panel_bytes + prefetch, 0, 1);
        }
      }
      c.add(a, lda, row);
    }
    c.finish(out, product.ldc);
  }
};

void dense_product(const DenseProduct& product) {
  constexpr int kRows = Shapes::kDenseRows;
  if (product.row_starts)
    return cover<DenseTile<DType::kFloat32, false, true>, kRows>(product, product.panels);
  if (product.next_a && product.rows == kRows && product.b_type == DType::kFloat32) {
    using Tile = DenseTile<DType::kFloat32, true>;
    return cover_panels<Tile, kRows, Tile::panels(kRows)>(product, 0, product.panels);
  }
  with_float_type(product.b_type,
                  [&]<DType Type>() { cover<DenseTile<Type>, kRows>(product, product.panels); });
}
