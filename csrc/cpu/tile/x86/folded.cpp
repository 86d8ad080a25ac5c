// Products with rotated weights on AVX-512 with VNNI. Each level is multiplied by its sub-scale once, in a
// register, for all rows. A sum then runs over the whole of K, so a tile can have twice the rows.
#include "cpu/tile/x86/folded.h"

#include <utility>

#include "cpu/tile/x86/avx512_intrinsics.h"

#define CATLASS_UNROLL _Pragma("GCC unroll 16")

namespace catlass::cpu {
namespace {

using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));

constexpr int kMostRows = 12;
// Activations come from another core, or from the L3 cache, so they are prefetched this many bytes ahead.
constexpr int kActivationLead = 2048;
constexpr int kFoldedBlockBytes = kSubBlock * kLanes;

// A few rows wait for memory, which is fastest as a single stream.
constexpr int panels_for(int rows) { return rows <= 3 ? 1 : 2; }

template <class T>
CATLASS_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
CATLASS_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Volatile statements keep their order. Without these two, the compiler moves each folding down to the
// products that wait for it, which costs a tenth of the speed.
CATLASS_INLINE Words add_products(Words sum, Words weights, Words four) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(four));
  return sum;
}
CATLASS_INLINE Words computed_here(Words value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Turns the codes of one block of a panel into bytes of 128 + level * sub-scale.
template <class Decoding, bool SparesRegisters>
class Folding {
 public:
  CATLASS_INLINE void read(const uint8_t* sub_scales, int64_t block) {
    static constexpr Words kFactors = table(factor_of, std::make_integer_sequence<int, kLanes>());
    static constexpr Words kOffsets = table(offset_of, std::make_integer_sequence<int, kLanes>());
    const auto codes = __m512i(Decoding::template sub_scale_code<Words>(sub_scales, block));
    factors_ = computed_here(Words(_mm512_permutexvar_epi32(codes, __m512i(kFactors))));
    offsets_ = computed_here(Words(_mm512_permutexvar_epi32(codes, __m512i(kOffsets))));
  }

  // Both bytes of a half end between 0 and 255, so 16-bit arithmetic carries nothing between them.
  CATLASS_INLINE Words fold(const uint8_t* block, int step) {
    // Keeps both in memory, since the tallest tile would otherwise spill its sums.
    if constexpr (SparesRegisters) asm volatile("" : "+m"(factors_), "+m"(offsets_));
    const auto codes = Halves(Decoding::template codes<Words>(block, step));
    return computed_here(Words(codes * Halves(factors_) + Halves(offsets_)));
  }

 private:
  static constexpr RotatedCodes kCodes = {Decoding::kBits};

  static constexpr int factor_of(int code) { return kCodes.sub_scale(code); }
  static constexpr int offset_of(int code) { return (128 - factor_of(code) * kCodes.centre()) * 0x101; }

  // For each code of a sub-scale, a word with its entry in both halves.
  template <int... Code>
  static consteval Words table(int (*entry)(int), std::integer_sequence<int, Code...>) {
    return Words{(static_cast<uint16_t>(entry(Code)) * 0x10001u)...};
  }

  Words factors_;
  Words offsets_;
};

// The sums of some rows with the panels from `panel` on. A last panel that has no neighbour is computed
// twice, which saves a narrower tile for each height.
template <int Rows>
class Tile {
 public:
  static constexpr int kPanels = panels_for(Rows);

  // Folding adds 128 to each weight, so a sum starts at -128 times the row's activations.
  CATLASS_INLINE Tile(const FoldedProduct& product, int panel)
      : product_(product),
        panel_(panel),
        neighbour_(panel + 1 < product.b.panels ? 1 : 0),
        pace_(product.pace),
        prefetch_(product.prefetch + panel * product.b.blocks * kBlockSteps * pace_),
        a_(product.a + product.b.first_block / 2 * product.group_stride +
           product.b.first_block % 2 * kSubBlock),
        to_next_group_(product.group_stride - kSubBlock) {
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const uint32_t excess = 128u * product.quantized[r].sum;
      CATLASS_UNROLL
      for (int i = 0; i < kChains * kPanels; ++i)
        sums_[i / kPanels][r][i % kPanels] = Words{} + (i < kPanels ? -excess : 0);
    }
  }

  // Folds each step's weights while the step before it is multiplied.
  template <class Decoding, bool Keeps>
  CATLASS_INLINE void add_packed() {
    const RotatedRun b = product_.b;
    const int64_t last = b.first_block + b.blocks - 1;
    const int64_t stride = neighbour_ * b.panel_bytes;
    const int64_t folded_stride = neighbour_ * b.blocks * kFoldedBlockBytes;
    const uint8_t* sub_scales = b.sub_scales + panel_ * b.panel_bytes;
    const uint8_t* block = b.codes + panel_ * b.panel_bytes;
    uint8_t* folded = Keeps ? first_folded() : nullptr;
    Folding<Decoding, /*SparesRegisters=*/Rows == kMostRows> foldings[kPanels];
    Words next[kPanels];
    CATLASS_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      foldings[p].read(sub_scales + p * stride, b.first_block);
      next[p] = foldings[p].fold(block + p * stride, 0);
    }
    for (int64_t index = b.first_block; index <= last; ++index) {
      // The last block looks ahead at itself, since nothing need lie behind it.
      const int64_t ahead = index < last ? 1 : 0;
      CATLASS_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        if (step == kBlockSteps - 1) block += ahead * Decoding::kBlockBytes;
        Words weights[kPanels];
        CATLASS_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          prefetch</*Locality=*/3>(1);
          weights[p] = next[p];
          if constexpr (Keeps) store(folded + p * folded_stride + step * kVectorBytes, weights[p]);
          next[p] = foldings[p].fold(block + p * stride, (step + 1) % kBlockSteps);
          if (step == kBlockSteps - 2) foldings[p].read(sub_scales + p * stride, index + ahead);
        }
        add_step(weights, index, step);
      }
      if constexpr (Keeps) folded += kFoldedBlockBytes;
      leave_block(index);
    }
  }

  CATLASS_INLINE void add_folded() {
    const int64_t end = product_.b.first_block + product_.b.blocks;
    const int64_t stride = neighbour_ * product_.b.blocks * kFoldedBlockBytes;
    const uint8_t* block = first_folded();
    for (int64_t index = product_.b.first_block; index < end; ++index, block += kFoldedBlockBytes) {
      CATLASS_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        prefetch</*Locality=*/2>(kPanels);
        Words weights[kPanels];
        CATLASS_UNROLL
        for (int p = 0; p < kPanels; ++p) weights[p] = load<Words>(block + p * stride + step * kVectorBytes);
        add_step(weights, index, step);
      }
      leave_block(index);
    }
  }

  CATLASS_INLINE void finish() const {
    const QuantizedRow* quantized = product_.quantized;
    const int64_t ldc = product_.ldc;
    float* c = product_.c + panel_ * kLanes;
    Floats scales[kPanels];
    CATLASS_UNROLL
    for (int p = 0; p < kPanels; ++p)
      scales[p] = load<Floats>(product_.scales + (panel_ + p * neighbour_) * product_.b.panel_bytes);
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r, c += ldc) {
      const float row_scale = quantized[r].scale;
      CATLASS_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        Words total = sums_[0][r][p];
        CATLASS_UNROLL
        for (int chain = 1; chain < kChains; ++chain) total += sums_[chain][r][p];
        store(c + p * neighbour_ * kLanes,
              __builtin_convertvector(Ints(total), Floats) * scales[p] * row_scale);
      }
    }
  }

 private:
  // A small tile keeps several sums for each output, so that a product need not wait for the one before it.
  static constexpr int kChains = Rows * kPanels <= 2 ? 4 : Rows * kPanels <= 6 ? 2 : 1;

  CATLASS_INLINE uint8_t* first_folded() const {
    return product_.folded + panel_ * product_.b.blocks * kFoldedBlockBytes;
  }

  // The prefetches are spread over the steps, since a CPU drops those that come in a burst.
  template <int Locality>
  CATLASS_INLINE void prefetch(int paces) {
    __builtin_prefetch(prefetch_, 0, Locality);
    prefetch_ += paces * pace_;
  }

  CATLASS_INLINE void add_step(const Words (&weights)[kPanels], int64_t index, int step) {
    // Two blocks share each line of activations, so they prefetch alternate rows.
    if (Rows > 3 && 2 * step < Rows)
      __builtin_prefetch(a_ + kActivationLead + (2 * step + (index & 1)) * kRotation);
    auto& sums = sums_[step % kChains];
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words four = Words{} + load<uint32_t>(a_ + r * kRotation + 4 * step);
      CATLASS_UNROLL
      for (int p = 0; p < kPanels; ++p) sums[r][p] = add_products(sums[r][p], weights[p], four);
    }
  }

  CATLASS_INLINE void leave_block(int64_t index) { a_ += index % 2 ? to_next_group_ : kSubBlock; }

  const FoldedProduct& product_;
  const int64_t panel_;
  const int64_t neighbour_;
  const int64_t pace_;
  const uint8_t* prefetch_;
  const int8_t* a_;
  const int64_t to_next_group_;
  Words sums_[kChains][Rows][kPanels];
};

template <class Decoding, bool Keeps>
struct FromPacked {
  template <int Rows>
  CATLASS_INLINE static void add_to(Tile<Rows>& tile) {
    tile.template add_packed<Decoding, Keeps>();
  }
};

struct FromFolded {
  template <int Rows>
  CATLASS_INLINE static void add_to(Tile<Rows>& tile) {
    tile.add_folded();
  }
};

template <class Source, int Rows>
[[gnu::noinline]] void multiply(const FoldedProduct& product, int panel) {
  Tile<Rows> tile(product, panel);
  Source::add_to(tile);
  tile.finish();
}

// Picks the tile that is exactly as high as the product.
template <class Source, int FewestRows, int Rows = kMostRows>
CATLASS_INLINE void cover(const FoldedProduct& product) {
  if constexpr (Rows > FewestRows) {
    if (product.rows < Rows) return cover<Source, FewestRows, Rows - 1>(product);
  }
  for (int panel = 0; panel < product.b.panels; panel += panels_for(Rows))
    multiply<Source, Rows>(product, panel);
}

void folded_product(const FoldedProduct& product) {
  if (product.is_folded) return cover<FromFolded, 1>(product);
  AllFormats::with_decoding</*IsRotated=*/true>(product.b.format, [&]<class Decoding>(Decoding) {
    if constexpr (Decoding::kBits < 8) {
      if (product.folded) return cover<FromPacked<Decoding, /*Keeps=*/true>, kMostRows / 2 + 1>(product);
      cover<FromPacked<Decoding, /*Keeps=*/false>, 1>(product);
    }
  });
}

}  // namespace

constinit const FoldedTiles kAvx512VnniFoldedTiles = {kMostRows, panels_for, folded_product};

}  // namespace catlass::cpu
