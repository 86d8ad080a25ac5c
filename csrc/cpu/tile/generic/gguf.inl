// Products with the block types of GGUF. One tile serves them all: it takes its arithmetic from a GgufForm,
// and its weights from a reader of packed or of unpacked panels.
//
// Besides what rotated.inl lists, the instruction set's Register has
//   kByteBias   what `add_bytes` wants added to each signed byte: 128 or 0
//   add_bytes   (sum, bytes, four): `add` for such bytes of any size, with one int32 sum in each word
//   look_up     (table, codes): replaces each byte, which is below 16, with that entry of the table

// The arithmetic of a type. With ShortSteps, that many steps of four k are summed in int16 and then widened.
template <int SubBlock, bool HasMinimums, int ShortSteps>
struct GgufForm {
  static constexpr int kParts = kSubBlock / SubBlock;  // the sub-blocks in a group of 32 k
  static constexpr int kSteps = kBlockSteps / kParts;  // of a sub-block
  static constexpr bool kHasMinimums = HasMinimums;
  static constexpr int kShortSteps = ShortSteps < kSteps ? ShortSteps : kSteps;
};

// Each step adds two products to an int16: 8 * 2 * 15 * 127 = 30480 fits, and so do half as many steps for
// each further bit. A table's levels are too large for that.
consteval int short_steps(const GgufType& type) {
  if (!Register::kShortSums || !type.levels.empty()) return 0;
  return type.bits() <= 4 ? 8 : 8 >> (type.bits() - 4);
}

// Reads panels as formats/gguf_panels.h packs them, 32 k at a time.
template <class Type>
class PackedGguf {
  using Panel = GgufPanel<Type>;
  using Columns = uint8_t __attribute__((vector_size(kLanes)));
  static constexpr GgufType kType = Type::kType;
  // Codes of 2 and 3 bits are read as twice their value.
  static constexpr int kSpacing = Panel::Codes::kCodes.spacing();

 public:
  using Form = GgufForm<kType.sub_block, kType.has_minimum(), short_steps(kType)>;
  // What `codes` gives for level 0.
  static constexpr int kCentre = kType.has_table() ? Register::kByteBias : kType.centre * kSpacing;

  CATLASS_INLINE PackedGguf(const PanelRun& run, int panel)
      : block_(run.data + panel * run.format.panel_bytes + run.first_group / Panel::kGroups * Panel::kBytes),
        group_(run.first_group % Panel::kGroups) {}
  CATLASS_INLINE PackedGguf(const GgufProduct& product, int panel) : PackedGguf(product.b, panel) {}

  // One panel is a single stream from memory, which is the fastest way to read it.
  static constexpr int panels(int) { return 1; }

  CATLASS_INLINE RegisterWords codes(int, int step, int reg) const {
    const uint8_t* group = block_ + Panel::kCodesAt + group_ * Panel::kGroupBytes + reg * Register::kBytes;
    const auto codes = Panel::Codes::Decoding::template codes<RegisterWords>(group, step);
    if constexpr (kType.has_table()) return Register::look_up(kBiasedLevels.at, codes);
    return codes;
  }

  CATLASS_INLINE Vec scales(int, int part) const {
    Vec scales = halves_at(0);
    if constexpr (kSpacing > 1) scales = scales * splat(1.0f / kSpacing);
    if constexpr (kType.sub_scale_bytes() > 0)
      scales = scales * as_floats(Type::sub_scale(sub_scales(), group_ * Form::kParts + part));
    return scales;
  }

  CATLASS_INLINE Vec minimums(int, int part) const {
    Vec minimums = halves_at(Panel::kMinimumsAt);
    if constexpr (kType.sub_scale_bytes() > 0)
      minimums = minimums * as_floats(Type::sub_minimum(sub_scales(), group_ * Form::kParts + part));
    return minimums;
  }

  // The prefetches are spread over the steps, since a CPU drops those that come in a burst.
  CATLASS_INLINE void prefetch(int step) const {
    constexpr int kShare = Panel::kBytes / Panel::kGroups;
    constexpr int kLines = (kShare + kVectorBytes - 1) / kVectorBytes;
    constexpr int kLead = kPageBytes * 3 / 2;
    if (step < kLines) __builtin_prefetch(block_ + group_ * kShare + kLead + step * kVectorBytes);
  }

  CATLASS_INLINE void next_group() {
    if (++group_ < Panel::kGroups) return;
    group_ = 0;
    block_ += Panel::kBytes;
  }

 private:
  struct Table {
    int8_t at[16];
  };
  static constexpr Table kBiasedLevels = [] {
    Table table = {};
    for (int code = 0; kType.has_table() && code < 16; ++code)
      table.at[code] = static_cast<int8_t>(kType.levels[code] + Register::kByteBias);
    return table;
  }();

  CATLASS_INLINE Vec halves_at(int offset) const {
    return load_fp16(reinterpret_cast<const uint16_t*>(block_ + offset));
  }
  CATLASS_INLINE const Columns* sub_scales() const {
    return reinterpret_cast<const Columns*>(block_ + Panel::kSubScalesAt);
  }
  CATLASS_INLINE static Vec as_floats(Columns integers) {
    return load_int8(reinterpret_cast<const uint8_t*>(&integers));
  }

  const uint8_t* block_;
  unsigned group_;
};

// Reads what `unpack_gguf` wrote. Each 32 k of a panel are eight vectors of codes, a vector of scales for
// each sub-block, and then any minimums.
template <class F>
class UnpackedGguf {
 public:
  using Form = F;
  static constexpr int kScalesAt = kBlockSteps * kVectorBytes;
  static constexpr int kMinimumsAt = kScalesAt + Form::kParts * kVectorBytes;
  static constexpr int kGroupBytes = kMinimumsAt + (Form::kHasMinimums ? Form::kParts * kVectorBytes : 0);

  CATLASS_INLINE UnpackedGguf(const GgufProduct& product, int panel)
      : panel_bytes_(product.b.groups * kGroupBytes),
        group_(product.unpacked + panel * panel_bytes_),
        pace_(product.pace),
        prefetch_(product.prefetch + panel * product.b.groups * kBlockSteps * pace_) {}

  static constexpr int panels(int rows) { return Shapes::int8_panels(rows); }

  CATLASS_INLINE RegisterWords codes(int panel, int step, int reg) const {
    return load_register(group_ + panel * panel_bytes_ + step * kVectorBytes + reg * Register::kBytes);
  }
  CATLASS_INLINE Vec scales(int panel, int part) const { return floats_at(panel, kScalesAt, part); }
  CATLASS_INLINE Vec minimums(int panel, int part) const { return floats_at(panel, kMinimumsAt, part); }

  CATLASS_INLINE void prefetch(int) {
    __builtin_prefetch(prefetch_, 0, 2);
    prefetch_ += pace_;
  }
  CATLASS_INLINE void next_group() { group_ += kGroupBytes; }

 private:
  CATLASS_INLINE Vec floats_at(int panel, int offset, int part) const {
    return load(reinterpret_cast<const float*>(group_ + panel * panel_bytes_ + offset) + part * kLanes);
  }

  const int64_t panel_bytes_;
  const uint8_t* group_;
  const int64_t pace_;
  const uint8_t* prefetch_;
};

template <class Reader>
struct GgufTile {
  using Form = typename Reader::Form;
  static constexpr int panels(int rows) { return Reader::panels(rows); }

  template <int Rows, int Panels>
  using Dots = RegisterWords[Rows][Panels][kPanelRegisters];

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const GgufProduct& product, int panel) {
    Reader b(product, panel);
    Accumulators<Rows, Panels> c;
    c.start(product.c + panel * kLanes, product.ldc, product.accumulate);
    const GgufGroup* a = product.a;
    for (const GgufGroup* end = a + product.b.groups * Rows; a != end; a += Rows, b.next_group()) {
      CATLASS_UNROLL
      for (int part = 0; part < Form::kParts; ++part) {
        Dots<Rows, Panels> dots;
        multiply(dots, a, b, part);
        accumulate(c, dots, a, b, part);
      }
    }
    c.finish(product.c + panel * kLanes, product.ldc);
  }

  // The dot products of one sub-block.
  template <int Rows, int Panels>
  CATLASS_INLINE static void multiply(Dots<Rows, Panels>& dots, const GgufGroup* a, Reader& b, int part) {
    constexpr int kWidth = Panels * kPanelRegisters;
    Dots<Rows, Panels> short_sums;
    CATLASS_UNROLL
    for (int i = 0; i < Form::kSteps; ++i) {
      const int step = part * Form::kSteps + i;
      RegisterWords codes[kWidth];
      CATLASS_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        if (w % kPanelRegisters == 0) b.prefetch(step);
        codes[w] = b.codes(w / kPanelRegisters, step, w % kPanelRegisters);
      }
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const RegisterWords four = word_everywhere(a[r].codes + 4 * step);
        const RegisterWords start =
            Form::kHasMinimums ? RegisterWords{} : word_everywhere(a[r].starts + part);
        CATLASS_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          RegisterWords& dot = dots[r][w / kPanelRegisters][w % kPanelRegisters];
          if constexpr (Form::kShortSteps == 0) {
            dot = Register::add_bytes(i == 0 ? start : dot, codes[w], four);
          } else {
            RegisterWords& sum = short_sums[r][w / kPanelRegisters][w % kPanelRegisters];
            sum = Register::add(i % Form::kShortSteps == 0 ? RegisterWords{} : sum, codes[w], four);
            if ((i + 1) % Form::kShortSteps == 0) dot = add_widened(i < Form::kShortSteps ? start : dot, sum);
          }
        }
      }
    }
  }

  CATLASS_INLINE static RegisterWords add_widened(RegisterWords total, RegisterWords short_sums) {
    return add_scaled(total, short_sums, RegisterWords{} + 0x00010001);
  }

  template <int Rows, int Panels>
  CATLASS_INLINE static void accumulate(Accumulators<Rows, Panels>& c, const Dots<Rows, Panels>& dots,
                                        const GgufGroup* a, const Reader& b, int part) {
    CATLASS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const Vec scales = b.scales(p, part);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r)
        c.at[r][p] = fma(as_floats(dots[r][p]), scales * splat(a[r].scale), c.at[r][p]);
      if constexpr (Form::kHasMinimums) {
        const Vec minimums = b.minimums(p, part);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) c.at[r][p] = fma(minimums, splat(a[r].sums[part]), c.at[r][p]);
      }
    }
  }

  CATLASS_INLINE static Vec as_floats(const RegisterWords (&integers)[kPanelRegisters]) {
    RegisterFloats floats[kPanelRegisters];
    CATLASS_UNROLL
    for (int i = 0; i < kPanelRegisters; ++i)
      floats[i] = __builtin_convertvector(RegisterInts(integers[i]), RegisterFloats);
    return __builtin_bit_cast(Vec, floats);
  }
};

constexpr int kPackedGgufRows = Shapes::kInt8Rows > 3 ? 3 : 1;

// Picks the tile that is exactly as high as the product, among those for unpacked codes.
template <class Form, int Rows = Shapes::kInt8Rows>
void cover_unpacked_gguf(const GgufProduct& product) {
  if constexpr (Rows > kPackedGgufRows + 1) {
    if (product.rows < Rows) return cover_unpacked_gguf<Form, Rows - 1>(product);
  }
  using Tile = GgufTile<UnpackedGguf<Form>>;
  cover_panels<Tile, Rows, Tile::panels(Rows)>(product, 0, product.b.panels);
}

void gguf_product(const GgufProduct& product) {
  TiledGgufTypes::with_type(product.b.format.index, [&]<class Type>(Type) {
    using Packed = PackedGguf<Type>;
    if (product.rows > kPackedGgufRows) return cover_unpacked_gguf<typename Packed::Form>(product);
    cover<GgufTile<Packed>, kPackedGgufRows>(product, product.b.panels);
  });
}

template <class Type>
void unpack_gguf_panel(const PanelRun& run, int panel, uint8_t* out) {
  using Form = typename PackedGguf<Type>::Form;
  using Unpacked = UnpackedGguf<Form>;
  PackedGguf<Type> b(run, panel);
  for (int64_t left = run.groups; left > 0; --left, b.next_group(), out += Unpacked::kGroupBytes) {
    CATLASS_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      CATLASS_UNROLL
      for (int reg = 0; reg < kPanelRegisters; ++reg)
        store_register(out + step * kVectorBytes + reg * Register::kBytes, b.codes(0, step, reg));
    }
    CATLASS_UNROLL
    for (int part = 0; part < Form::kParts; ++part) {
      store(reinterpret_cast<float*>(out + Unpacked::kScalesAt) + part * kLanes, b.scales(0, part));
      if constexpr (Form::kHasMinimums)
        store(reinterpret_cast<float*>(out + Unpacked::kMinimumsAt) + part * kLanes, b.minimums(0, part));
    }
  }
}

void unpack_gguf(const PanelRun& run, uint8_t* out) {
  TiledGgufTypes::with_type(run.format.index, [&]<class Type>(Type) {
    const int64_t panel_bytes = run.groups * UnpackedGguf<typename PackedGguf<Type>::Form>::kGroupBytes;
    for (int panel = 0; panel < run.panels; ++panel)
      unpack_gguf_panel<Type>(run, panel, out + panel * panel_bytes);
  });
}

template <class Type>
void widen_gguf_panel(const PanelRun& run, int panel, float* out) {
  using Packed = PackedGguf<Type>;
  using Form = typename Packed::Form;
  // `decode` reads unsigned bytes, so signed levels move up by 128.
  constexpr uint32_t kRaise = Type::kType.has_table() && Register::kByteBias == 0 ? 128 : 0;
  Packed b(run, panel);
  for (int64_t left = run.groups; left > 0; --left, b.next_group()) {
    alignas(64) uint8_t bytes[kBlockSteps][kVectorBytes];
    CATLASS_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      b.prefetch(step);
      for (int reg = 0; reg < kPanelRegisters; ++reg)
        store_register(bytes[step] + reg * Register::kBytes, b.codes(0, step, reg) ^ kRaise * 0x01010101u);
    }
    for (int part = 0; part < Form::kParts; ++part) {
      const Vec scales = b.scales(0, part);
      Vec minimums = splat(0);
      if constexpr (Form::kHasMinimums) minimums = b.minimums(0, part);
#pragma GCC unroll 1
      for (int step = part * Form::kSteps; step < (part + 1) * Form::kSteps; ++step) {
        CATLASS_UNROLL
        for (int i = 0; i < 4; ++i, out += kLanes)
          store(out, fma(decode<8>(bytes[step], i) - splat(Packed::kCentre + kRaise), scales, minimums));
      }
    }
  }
}

void widen_gguf(const PanelRun& run, float* out) {
  TiledGgufTypes::with_type(run.format.index, [&]<class Type>(Type) {
    for (int panel = 0; panel < run.panels; ++panel)
      widen_gguf_panel<Type>(run, panel, out + panel * run.groups * kSubBlock * kLanes);
  });
}

void quantize_gguf(const float* x, int64_t groups, int type, GgufGroup* out, int64_t stride) {
  int centre = 0;
  bool has_halves = false;
  bool has_minimums = false;
  TiledGgufTypes::with_type(type, [&]<class Type>(Type) {
    centre = PackedGguf<Type>::kCentre;
    has_halves = PackedGguf<Type>::Form::kParts == 2;
    has_minimums = PackedGguf<Type>::Form::kHasMinimums;
  });
  constexpr int64_t kAtOnce = 16;
  Int8Group rounded[kAtOnce];
  for (int64_t first = 0; first < groups; first += kAtOnce) {
    const int64_t count = smaller(kAtOnce, groups - first);
    quantize(x + first * kSubBlock, DType::kFloat32, count * kSubBlock, kSubBlock, rounded, 1);
    for (const Int8Group* group = rounded; group != rounded + count; ++group, out += stride) {
      __builtin_memcpy(out->codes, group->codes, sizeof out->codes);
      out->scale = group->scale;
      // Unlike the group's own sum, this is a number even if an element is not finite.
      const int32_t whole = group->start[0] / -8;
      int32_t back = 0;
      for (int k = kSubBlock / 2; has_halves && k < kSubBlock; ++k) back += group->codes[k];
      const int32_t sums[2] = {whole - back, back};
      for (int part = 0; part < 2; ++part) {
        if (has_minimums) {
          out->sums[part] = static_cast<float>(sums[part]) * group->scale;
        } else {
          out->starts[part] = -centre * sums[part];
        }
      }
    }
  }
}

constexpr GgufTiles kGgufTiles = {.packed_rows = kPackedGgufRows,
                                  .panels = Shapes::int8_panels(Shapes::kInt8Rows),
                                  .quantize = quantize_gguf,
                                  .unpack = unpack_gguf,
                                  .product = gguf_product,
                                  .widen = widen_gguf};
