// Reading quantized panels.

constexpr int kPageBytes = 4096;

// Walks a run of panels group by group.
template <int Bits>
struct PanelCursor {
  const uint8_t* header;
  const uint8_t* codes;
  int64_t left_in_block;
  const PanelFormat format;

  CATLASS_INLINE PanelCursor(const PanelRun& run, int panel) : format(run.format) {
    header = run.data + panel * format.panel_bytes;
    int64_t skipped = 0;
    if (run.first_group > 0) {
      const int64_t block_bytes = format.header_bytes + format.groups_in_block * group_bytes();
      header += run.first_group / format.groups_in_block * block_bytes;
      skipped = run.first_group % format.groups_in_block;
    }
    codes = header + format.header_bytes + skipped * group_bytes();
    left_in_block = format.groups_in_block - skipped;
  }

  CATLASS_INLINE int group_bytes() const { return format.group * kLanes * Bits / 8; }

  CATLASS_INLINE Vec header_vector(int panel, int index) const {
    const DType type = format.header_type == DType::kFloat16 ? DType::kFloat16 : DType::kFloat32;
    return load_as(header + panel * format.panel_bytes, type, index * kLanes);
  }
  CATLASS_INLINE Vec scales(int panel) const { return header_vector(panel, 0); }
  // The scales times a power of two, for a format whose header may hold exponents.
  CATLASS_INLINE Vec scales_times(int panel, float factor) const {
    if (format.header_type != DType::kInt8) return scales(panel) * splat(factor);
    return times_pow2(splat(factor / 2), load_int8(header + panel * format.panel_bytes));
  }
  CATLASS_INLINE Vec shifts(int panel) const { return header_vector(panel, 1); }

  template <int Panels, int Locality>
  CATLASS_INLINE void prefetch_group(int64_t distance) const {
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const uint8_t* ahead = codes + distance + p * format.panel_bytes;
      CATLASS_UNROLL
      for (int line = 0; line <= Bits; ++line) __builtin_prefetch(ahead + line * kVectorBytes, 0, Locality);
    }
  }

  // One panel is a single sequential stream, and is fetched a page ahead. Several are short streams that the
  // hardware cannot follow, so they fetch the next tile's into the L2 cache.
  template <int Panels>
  CATLASS_INLINE void prefetch() const {
    if constexpr (Panels == 1) return prefetch_group<1, 3>(kPageBytes);
    prefetch_group<Panels, 1>(Panels * format.panel_bytes);
  }

  // Prefetches 4 KB ahead in total, split evenly among the panels. Near the end of a panel, it prefetches the
  // one that replaces it in the next tile.
  template <int Panels>
  CATLASS_INLINE void prefetch_streams(const uint8_t* end_of_first) const {
    constexpr int kLead = kPageBytes / Panels;
    prefetch_group<Panels, 3>(kLead + (end_of_first - codes > kLead ? 0 : (Panels - 1) * format.panel_bytes));
  }

  CATLASS_INLINE void next_group() {
    codes += group_bytes();
    if (--left_in_block > 0) return;
    header = codes;
    codes += format.header_bytes;
    left_in_block = format.groups_in_block;
  }
};
