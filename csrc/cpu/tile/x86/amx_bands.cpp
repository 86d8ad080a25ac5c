// Products with a scale for each group, on AMX. It takes the dot products, and vectors apply the scales.
//
// While AMX works, an Intel core does one float operation on a vector in a cycle, and that sets the pace. So
// the codes are multiplied as bf16, which is just as exact and as fast, and gives sums that need no
// conversion. Within each four k, both operands have the order 0, 2, 1, 3, in which the weights are cheapest
// to unpack.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/amx_registers.h"
#include "cpu/tile/x86/avx512_intrinsics.h"

namespace catlass::cpu {
namespace {

// clang-format off: each file builds on those above it.
#include "cpu/tile/x86/avx512_vectors.inl"
#include "cpu/tile/generic/common.inl"
#include "cpu/tile/generic/panel_cursor.inl"
// clang-format on

// A slab of a strip is unpacked once, and stays in the L1 cache while the rows go by. Each of its groups has
// a register for its dot products.
constexpr int kSlabGroups = 4;

using Halves = uint16_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

// Picks 32 of the floats in two vectors as bf16, which must hold them exactly.
CATLASS_INLINE Ints pick_bf16(Vec first, Vec second, Halves order) {
  return _mm512_permutex2var_epi16(Ints(first), Ints(order * 2 + 1), Ints(second));
}

// Lane i is `join` of all lanes of rows[i].
template <class Join>
CATLASS_INLINE Vec across_lanes(const Vec (&rows)[kMatrixRows], Join join) {
  constexpr Words kEven = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  const auto fold = [&](Vec a, Vec b) {
    return join(_mm512_permutex2var_ps(a, Ints(kEven), b), _mm512_permutex2var_ps(a, Ints(kEven + 1), b));
  };
  const auto four = [&](int i) { return fold(fold(rows[i], rows[i + 1]), fold(rows[i + 2], rows[i + 3])); };
  return fold(fold(four(0), four(4)), fold(four(8), four(12)));
}

template <DType Type>
void quantize_typed(const void* const* rows, int64_t count, int group, BandGroup* out) {
  constexpr Halves kOrder = {0,  2,  1,  3,  4,  6,  5,  7,  8,  10, 9,  11, 12, 14, 13, 15,
                             16, 18, 17, 19, 20, 22, 21, 23, 24, 26, 25, 27, 28, 30, 29, 31};
  const Vec zero = splat(0);
  for (int64_t first = 0; first < count; first += group, ++out) {
    Vec low[kMatrixRows], high[kMatrixRows], parts[kMatrixRows];
    CATLASS_UNROLL
    for (int r = 0; r < kMatrixRows; ++r) {
      low[r] = load_until(rows[r], Type, first, count);
      high[r] = group == 32 ? load_until(rows[r], Type, first + kLanes, count) : zero;
      parts[r] = max(_mm512_abs_ps(low[r]), _mm512_abs_ps(high[r]));
    }
    const Vec largest = across_lanes(parts, [](Vec a, Vec b) { return max(a, b); });
    const Vec ratios = largest >= kTiny ? 127.0f / largest : zero;
    CATLASS_UNROLL
    for (int r = 0; r < kMatrixRows; ++r) {
      const Vec low_codes = nearest(low[r] * ratios[r]), high_codes = nearest(high[r] * ratios[r]);
      _mm512_store_si512(out->codes[r], pick_bf16(low_codes, high_codes, kOrder));
      parts[r] = low_codes + high_codes;
    }
    // An infinity or a NaN makes its code, and so the sum, NaN whatever the ratio is.
    const Vec sums = across_lanes(parts, [](Vec a, Vec b) { return a + b; });
    store(out->scales, sums != sums ? sums : ratios > 0 ? 1.0f / ratios : zero);
    store(out->sums, sums);
  }
}

void quantize(const void* const* rows, DType type, int64_t count, int group, BandGroup* out) {
  with_float_type(type, [&]<DType Type>() { quantize_typed<Type>(rows, count, group, out); });
}

// One group of one panel, with the middle code taken off.
struct PanelGroup {
  Ints pairs[16];
  Vec scales, shifts;
};

// The integer that each nibble stands for, as bf16.
CATLASS_INLINE Ints nibble_table(const PanelFormat& format) {
  constexpr Vec kCentred = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const Vec values =
      format.is_e2m1 ? load_int8(reinterpret_cast<const uint8_t*>(Mxfp4::kDoubledLevels)) : kCentred;
  // The permutation reads five bits, so the table is there twice.
  constexpr Halves kTwice = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                             0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return pick_bf16(values, values, kTwice);
}

CATLASS_INLINE void unpack_nibbles(Ints codes, Ints table, Ints* pairs) {
  CATLASS_UNROLL
  for (int i = 0; i < 4; ++i)
    pairs[i] = _mm512_permutexvar_epi16(Ints(Halves(codes) >> (i % 2 * 8 + i / 2 * 4)), table);
}

CATLASS_INLINE void unpack_bytes(Ints codes, Ints* pairs) {
  constexpr Words kFirstBytes = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  // A byte in the lowest bits of 2^23 adds its value to that.
  const auto value = [&](int byte) {
    return Vec(_mm512_mask_shuffle_epi8(Ints(splat(0x1p23f)), 0x1111111111111111, codes,
                                        Ints(kFirstBytes + byte))) -
           (0x1p23f + 128);
  };
  pairs[0] = Ints(Words(value(0)) >> 16 | Words(value(2)));
  pairs[1] = Ints(Words(value(1)) >> 16 | Words(value(3)));
}

template <int Bits>
void unpack(const PanelRun& run, PanelGroup (*slab)[kSlabGroups]) {
  const Ints table = nibble_table(run.format);
  for (int panel = 0; panel < run.panels; ++panel) {
    PanelCursor<Bits> b(run, panel);
    PanelGroup* out = slab[panel];
    for (int64_t group = 0; group < run.groups; ++group, ++out, b.next_group()) {
      Ints* pairs = out->pairs;
      for (int byte = 0; byte < b.group_bytes(); byte += kVectorBytes, pairs += 16 / Bits) {
        const Ints codes = _mm512_loadu_si512(b.codes + byte);
        Bits == 4 ? unpack_nibbles(codes, table, pairs) : unpack_bytes(codes, pairs);
      }
      out->scales = b.format.is_e2m1 ? b.scales_times(0, 0.5f) : b.scales(0);
      if (b.format.shifted) out->shifts = b.shifts(0);
    }
  }
}

// Bytes of each panel that the next slab reads.
struct Later {
  const uint8_t* data;
  int64_t bytes;
};

using Dots = Vec[kMatrixRows];

// Stores the group before it, whose products are done by now, and starts this one's.
template <int Group>
CATLASS_INLINE void take_dots(const BandGroup* a, const PanelGroup* b, int64_t groups, Dots* dots) {
  constexpr int kA = kSlabGroups + Group % 2, kB = kA + 2, kBefore = (Group + kSlabGroups - 1) % kSlabGroups;
  if (Group < groups) {
    zero_matrix<Group>();
    load_matrix<kA>(a[Group].codes, kVectorBytes);
    load_matrix<kB>(b[Group].pairs, kVectorBytes);
    add_product<Factors::kBfloat16, Group, kA, kB>();
  }
  store_matrix<kBefore>(dots[kBefore], kVectorBytes);
}

template <class Use>
CATLASS_INLINE void for_each_group(Use use) {
  use.template operator()<0>(), use.template operator()<1>(), use.template operator()<2>(),
      use.template operator()<3>();
}

// AMX runs a panel ahead of the vectors, which hides its latency.
template <bool Shifted>
[[gnu::noinline]] void multiply_slab(const BandProduct slab, const PanelGroup (*unpacked)[kSlabGroups],
                                     bool accumulate, Later later) {
  const int64_t groups = slab.b.groups;
  const BandGroup* a = slab.a;
  float* c = slab.c;
  Dots dots[kSlabGroups];
  for_each_group([&]<int Group> { take_dots<Group>(a, unpacked[0], groups, dots); });
  // Each band fetches its share of the next slab, so that memory is busy throughout.
  const int64_t share = (later.bytes / kVectorBytes / slab.bands + 1) * kVectorBytes;
  for (int64_t left = slab.bands; left > 0; --left, c += kMatrixRows * slab.ldc, later.data += share) {
    for (int panel = 0; panel < slab.b.panels; ++panel) {
      const bool last = panel + 1 == slab.b.panels;
      const BandGroup* next_a = last && left > 1 ? a + slab.band_stride : a;
      const PanelGroup *b = unpacked[panel], *next_b = unpacked[last ? 0 : panel + 1];
      for (int64_t byte = 0; byte < share; byte += kVectorBytes)
        __builtin_prefetch(later.data + panel * slab.b.format.panel_bytes + byte, 0, 2);
      Accumulators<kMatrixRows, 1> sums;
      sums.start(c + panel * kLanes, slab.ldc, accumulate);
      for_each_group([&]<int Group>() __attribute__((always_inline)) {
        if (Group < groups) {
          const Vec scales = b[Group].scales, shifts = Shifted ? b[Group].shifts : splat(0);
          CATLASS_UNROLL
          for (int r = 0; r < kMatrixRows; ++r) {
            const Vec dot = Shifted ? fma(shifts, splat(a[Group].sums[r]), dots[Group][r]) : dots[Group][r];
            sums.at[r][0] = fma(dot, scales * splat(a[Group].scales[r]), sums.at[r][0]);
          }
        }
        take_dots<Group>(next_a, next_b, groups, dots);
      });
      sums.finish(c + panel * kLanes, slab.ldc);
      a = next_a;
    }
  }
}

void product(const BandProduct& given) {
  const PanelFormat& format = given.b.format;
  const BorrowedRegisters borrowed;
  RegisterShapes shapes;
  for (int index = 0; index < kSlabGroups; ++index) shapes.set(index, kMatrixRows, kVectorBytes);
  for (int index = kSlabGroups; index < kSlabGroups + 2; ++index) {
    shapes.set(index, kMatrixRows, 2 * format.group);
    shapes.set(index + 2, format.group / 2, kVectorBytes);
  }
  shapes.apply();

  const auto bytes_of = [&](int64_t groups) {
    return groups / format.groups_in_block * format.header_bytes +
           groups * format.group * kLanes * format.bits / 8;
  };
  PanelGroup unpacked[kStripPanels][kSlabGroups];
  for (int64_t done = 0; done < given.b.groups; done += kSlabGroups) {
    BandProduct slab = given;
    slab.a += done;
    slab.b.first_group += done;
    slab.b.groups = smaller(kSlabGroups, given.b.groups - done);
    format.bits == 4 ? unpack<4>(slab.b, unpacked) : unpack<8>(slab.b, unpacked);
    // After the last slab comes the next strip's first.
    const int64_t next = done + kSlabGroups < given.b.groups ? bytes_of(slab.b.first_group + kSlabGroups)
                                                             : given.b.panels * format.panel_bytes;
    (format.shifted
         ? multiply_slab<true>
         : multiply_slab<false>)(slab, unpacked, done > 0, {given.b.data + next, bytes_of(kSlabGroups)});
  }
}

}  // namespace

constinit const BandTiles kAmxBandTiles = {{48, 96}, quantize, product};

}  // namespace catlass::cpu
