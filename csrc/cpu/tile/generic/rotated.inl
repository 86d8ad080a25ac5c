// Rotating activations, and multiplying them by rotated weights. This code works on one register at a time.
//
// The instruction set defines Register, with
//   kBytes        of a register
//   kShortSums    whether `add` keeps two int16 sums in each word, and not one int32
//   add           (sum, codes, four): adds the products of each word's unsigned codes with four activations
//   pick          optional, where `add` takes any bytes: (table, places) shuffles within each 16 bytes
//   add_scaled    only with short sums: see the function of that name below

using RegisterWords = uint32_t __attribute__((vector_size(Register::kBytes)));
using RegisterInts = int32_t __attribute__((vector_size(Register::kBytes)));
using RegisterShorts = int16_t __attribute__((vector_size(Register::kBytes)));
using RegisterHalves = uint16_t __attribute__((vector_size(Register::kBytes)));
using RegisterFloats = float __attribute__((vector_size(Register::kBytes)));
constexpr int kRegisterLanes = Register::kBytes / 4, kPanelRegisters = kLanes / kRegisterLanes;
// Where full bytes are multiplied as fast as small codes, the sub-scales are best applied while unpacking.
constexpr bool kFoldsSubScales = ExactDot::kWords == 1;

template <class T = RegisterWords>
CATLASS_INLINE T load_register(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
CATLASS_INLINE void store_register(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
CATLASS_INLINE RegisterWords word_everywhere(const void* from) {
  return RegisterWords{} + load_register<uint32_t>(from);
}

// Adds each word's sum times its sub-scale, which both halves of `pair` hold.
template <class R = Register>
CATLASS_INLINE RegisterWords add_scaled(RegisterWords total, RegisterWords sum, RegisterWords pair) {
  if constexpr (R::kShortSums) return R::add_scaled(total, sum, pair);
  return total + sum * RegisterWords(RegisterInts(pair) >> 16);
}

// Each lane becomes the sum with its partner if it is the lower of the two, and otherwise the difference.
template <int Distance, int... Lane>
CATLASS_INLINE RegisterFloats mix_lanes(RegisterFloats x, std::integer_sequence<int, Lane...> lanes) {
  const RegisterWords signs = {(Lane & Distance ? 1u << 31 : 0)...};
  x = __builtin_shufflevector(x, x, (Lane ^ Distance)...) + RegisterFloats(RegisterWords(x) ^ signs);
  if constexpr (2 * Distance < kRegisterLanes) return mix_lanes<2 * Distance>(x, lanes);
  return x;
}

CATLASS_INLINE void rotate_group(const float* x, float* out) {
  constexpr int kCount = kRotation / kRegisterLanes;
  RegisterFloats mixed[kCount];
  CATLASS_UNROLL
  for (int i = 0; i < kCount; ++i)
    mixed[i] = mix_lanes<1>(load_register<RegisterFloats>(x + i * kRegisterLanes) * 0.125f,
                            std::make_integer_sequence<int, kRegisterLanes>());
  CATLASS_UNROLL
  for (int distance = 1; distance < kCount; distance *= 2) {
    CATLASS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const RegisterFloats low = mixed[i];
      const RegisterFloats high = mixed[i + distance];
      mixed[i] = low + high;
      mixed[i + distance] = low - high;
    }
  }
  CATLASS_UNROLL
  for (int i = 0; i < kCount; ++i) store_register(out + i * kRegisterLanes, mixed[i]);
}

void rotate(const float* x, int64_t count, float* out) {
  int64_t first = 0;
  for (; first + kRotation <= count; first += kRotation) {
    // The rows were written by other cores, or are too many for the L2 cache.
    CATLASS_UNROLL
    for (int i = 0; i < kRotation; i += kLanes)
      __builtin_prefetch(x + first + i + kPageBytes / sizeof(float));
    rotate_group(x + first, out + first);
  }
  if (first == count) return;
  alignas(64) float padded[kRotation] = {};
  __builtin_memcpy(padded, x + first, (count - first) * sizeof(float));
  rotate_group(padded, out + first);
}

QuantizedRow quantize_rotated(const float* x, int64_t count, float* scratch, int8_t* codes,
                              int64_t group_stride) {
  rotate(x, count, scratch);
  const int64_t padded = (count + kRotation - 1) / kRotation * kRotation;
  const Vec zero = splat(0);
  Vec highest[2] = {zero, zero}, nans = zero;
  for (int64_t i = 0; i < padded; i += kRotation) {
    CATLASS_UNROLL
    for (int j = 0; j < kRotation / kLanes; ++j) {
      const Vec value = load(scratch + i + j * kLanes);
      highest[j % 2] = max(max(value, zero - value), highest[j % 2]);
    }
    // An infinity or a NaN reaches every element of its group.
    nans = fma(load(scratch + i), zero, nans);
  }
  const float highest_of_all = max_lanes(max(highest[0], highest[1]));
  const float largest = highest_of_all + sum_lanes(nans) + highest_of_all * 0.0f;
  if (!(largest >= kTiny)) {
    for (int64_t i = 0; i < padded; i += kRotation, codes += group_stride)
      __builtin_memset(codes, 0, kRotation);
    return {largest * 0.0f, 0};
  }
  const float ratio = 127.0f / largest;
  Vec sums[2] = {zero, zero};
  for (int64_t i = 0; i < padded; i += kRotation, codes += group_stride) {
    CATLASS_UNROLL
    for (int j = 0; j < kRotation / kLanes; ++j) {
      const Vec rounded = nearest(load(scratch + i + j * kLanes) * splat(ratio));
      round_to_int8(codes + j * kLanes, rounded);
      sums[j % 2] = sums[j % 2] + rounded;
    }
  }
  return {1.0f / ratio, static_cast<int32_t>(sum_lanes(sums[0] + sums[1]))};
}

// How a tile reads one register's columns of a block of 32 k, as the weight's format packs it.
template <class Decoding>
struct PackedBlock {
  static constexpr RotatedCodes kCodes = {Decoding::kBits};
  static constexpr int kBytes = Decoding::kBlockBytes;
  static constexpr bool kIsPacked = true;

  CATLASS_INLINE static RegisterWords codes(const uint8_t* block, int step) {
    return Decoding::template codes<RegisterWords>(block, step);
  }
  // Each column's sub-scale, in both halves of its word.
  CATLASS_INLINE static RegisterWords sub_scales(const uint8_t*, const uint8_t* packed, int64_t index) {
    const auto code = Decoding::template sub_scale_code<RegisterWords>(packed, index);
    return RegisterWords(kCodes.sub_scale(RegisterShorts(code | code << 16)));
  }
};

// The same for a block that `unpack_rotated` has written without folding.
struct UnpackedBlock {
  static constexpr int kBytes = kUnpackedBlockBytes;
  static constexpr bool kIsPacked = false;

  CATLASS_INLINE static RegisterWords codes(const uint8_t* block, int step) {
    return load_register(block + step * kVectorBytes);
  }
  CATLASS_INLINE static RegisterWords sub_scales(const uint8_t* block, const uint8_t*, int64_t) {
    return codes(block, kBlockSteps);
  }
};

// Calls use(block) with the run's PackedBlock. 8-bit codes never come here, since the exact tile reads them.
template <class Use>
CATLASS_INLINE void with_packed_block(const RotatedRun& run, Use use) {
  AllFormats::with_decoding</*IsRotated=*/true>(run.format, [&]<class Decoding>(Decoding) {
    if constexpr (Decoding::kBits < 8) use(PackedBlock<Decoding>());
  });
}

template <class Block, bool Folds>
void unpack_blocks(const RotatedRun run, uint8_t* out) {
  for (int panel = 0; panel < run.panels; ++panel) {
    const uint8_t* block = run.codes + panel * run.panel_bytes;
    for (int64_t index = run.first_block; index < run.first_block + run.blocks; ++index) {
      __builtin_prefetch(block + kPageBytes / 2);
      CATLASS_UNROLL
      for (int byte = 0; byte < kVectorBytes; byte += Register::kBytes) {
        const auto sub_scales = RegisterHalves(
            Block::sub_scales(nullptr, run.sub_scales + panel * run.panel_bytes + byte, index));
        // Both bytes of a half end between 0 and 255, so 16-bit arithmetic carries nothing between them.
        const RegisterHalves offset = (128 - sub_scales * uint16_t{Block::kCodes.centre()}) * 0x101;
        CATLASS_UNROLL
        for (int step = 0; step < kBlockSteps; ++step) {
          const auto codes = RegisterHalves(Block::codes(block + byte, step));
          store_register(out + step * kVectorBytes + byte, Folds ? codes * sub_scales + offset : codes);
        }
        if constexpr (!Folds) store_register(out + kBlockSteps * kVectorBytes + byte, sub_scales);
      }
      block += Block::kBytes;
      out += Folds ? kSubBlock * kLanes : kUnpackedBlockBytes;
    }
  }
}

void unpack_rotated(const RotatedRun& run, bool folds, uint8_t* out) {
  with_packed_block(run, [&]<class Block>(Block) {
    folds ? unpack_blocks<Block, true>(run, out) : unpack_blocks<Block, false>(run, out);
  });
}

// A sum starts at minus the centre times its activations, so it ends as a sum of levels. An int16 may wrap
// on the way, but its end fits: 16 products of 5 bits are at most 16 * 16 * 127 = 32512, and so are 8 of 6.
constexpr int sums_in_block(int bits) { return Register::kShortSums && bits == 6 ? 2 : 1; }

void rotated_starts(const int8_t* codes, int64_t blocks, int bits, int32_t* out) {
  const int centre = RotatedCodes{bits}.centre();
  const int halves = sums_in_block(bits);
  for (int64_t block = 0; block < blocks; ++block, codes += kSubBlock, out += 2) {
    uint32_t front[2] = {}, back[2] = {};
    CATLASS_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      front[step / 4] += codes[4 * step] + codes[4 * step + 1];
      back[step / 4] += codes[4 * step + 2] + codes[4 * step + 3];
    }
    if (halves == 1) {
      front[0] += front[1];
      back[0] += back[1];
    }
    for (int half = 0; half < 2; ++half) {
      const uint32_t low = -centre * front[half];
      const uint32_t high = -centre * back[half];
      out[half] = static_cast<int32_t>(Register::kShortSums ? (low & 0xffff) | high << 16 : low + high);
    }
  }
}

// With `Streams`, one row reads that many panels from memory side by side.
template <class Block, int Sums, int Streams = 0>
struct RotatedTile {
  static constexpr int panels(int rows) { return Streams ? Streams : Shapes::int8_panels(rows); }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const RotatedProduct& product, int panel) {
    constexpr int kWidth = Panels * kPanelRegisters, kSteps = kBlockSteps / Sums;
    const RotatedRun b = product.b;
    const int64_t lda = product.lda;
    const auto offset_of = [&](int w) {
      return (panel + w / kPanelRegisters) * b.panel_bytes + w % kPanelRegisters * Register::kBytes;
    };
    const int8_t* a = product.a;
    const int32_t* starts = product.starts;
    const uint8_t* block = b.codes;
    const uint8_t* prefetch = product.prefetch;
    int32_t* c = product.c + panel * kLanes;
    RegisterWords totals[Rows][kWidth];
    CATLASS_UNROLL
    for (int i = 0; i < Rows * kWidth; ++i)
      totals[i / kWidth][i % kWidth] =
          product.accumulate ? load_register(c + i / kWidth * kStrip + i % kWidth * kRegisterLanes)
                             : RegisterWords{};
    for (int64_t index = b.first_block; index < b.first_block + b.blocks;
         ++index, block += Block::kBytes, a += kSubBlock, starts += 2) {
      // Prefetch as PanelCursor does, but further ahead for a single stream.
      constexpr int kLead = Panels == 1 ? kPageBytes * 3 / 2 : kPageBytes / Panels;
      constexpr int kLines = Panels * (Block::kBytes / kVectorBytes + (Panels > 1 ? 1 : 0));
      const bool nears_end = (b.first_block + b.blocks - index) * Block::kBytes <= kLead;
      const int64_t ahead = Panels == 1 ? kLead
                            : Streams   ? kLead + (nears_end ? (Panels - 1) * b.panel_bytes : 0)
                                        : Panels * b.panel_bytes;
      if (prefetch) __builtin_prefetch(prefetch += kVectorBytes, 0, 2);
      CATLASS_UNROLL
      for (int part = 0; part < Sums; ++part) {
        RegisterWords sums[Rows][kWidth];
        CATLASS_UNROLL
        for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
          // The prefetches are spread over the steps, since a CPU drops those that come in a burst.
          CATLASS_UNROLL
          for (int i = step * kLines / kBlockSteps; Block::kIsPacked && i < (step + 1) * kLines / kBlockSteps;
               ++i)
            __builtin_prefetch(
                block + offset_of(i % Panels * kPanelRegisters) + i / Panels * kVectorBytes + ahead, 0,
                Panels == 1 || Streams ? 3 : 1);
          RegisterWords codes[kWidth];
          CATLASS_UNROLL
          for (int w = 0; w < kWidth; ++w) codes[w] = Block::codes(block + offset_of(w), step);
          CATLASS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const RegisterWords four = word_everywhere(a + r * lda + 4 * step);
            CATLASS_UNROLL
            for (int w = 0; w < kWidth; ++w) {
              sums[r][w] = step % kSteps ? Register::add(sums[r][w], codes[w], four)
                                         : Register::add(word_everywhere(starts + r * (lda / 16) + part),
                                                         codes[w], four);
            }
          }
        }
        CATLASS_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          const RegisterWords sub_scales =
              Block::sub_scales(block + offset_of(w), b.sub_scales + offset_of(w), index);
          CATLASS_UNROLL
          for (int r = 0; r < Rows; ++r) totals[r][w] = add_scaled(totals[r][w], sums[r][w], sub_scales);
        }
      }
    }
    CATLASS_UNROLL
    for (int i = 0; i < Rows * kWidth; ++i)
      store_register(c + i / kWidth * kStrip + i % kWidth * kRegisterLanes, totals[i / kWidth][i % kWidth]);
  }
};

void rotated_product(const RotatedProduct& product) {
  const int panels = product.b.panels;
  with_packed_block(product.b, [&]<class Block>(Block) {
    constexpr int kSums = sums_in_block(Block::kCodes.bits);
    if constexpr (!kFoldsSubScales) {
      if (product.is_unpacked)
        return cover<RotatedTile<UnpackedBlock, kSums>, Shapes::kInt8Rows>(product, panels);
    }
    if constexpr (Shapes::kRowStreams > 1) {
      if (product.streams) return cover<RotatedTile<Block, kSums, Shapes::kRowStreams>, 1>(product, panels);
    }
    cover<RotatedTile<Block, kSums>, Shapes::kInt8Rows>(product, panels);
  });
}

void scale_rotated(const RotatedSums& given) {
  const RotatedSums s = given;
  for (int64_t j = 0; j < s.panels * kLanes; j += kRegisterLanes) {
    const auto scales =
        load_register<RegisterFloats>(s.first_panel + j / kLanes * s.panel_bytes + j % kLanes * 4);
    for (int64_t i = 0; i < s.rows; ++i) {
      const auto centred = RegisterInts(load_register(s.sums + i * kStrip + j) - s.code_offset * s.a[i].sum);
      store_register(s.out + i * s.stride + j,
                     __builtin_convertvector(centred, RegisterFloats) * scales * s.a[i].scale);
    }
  }
}

void widen_folded(const uint8_t* bytes, int64_t depth, float* out) {
  for (int64_t k = 0; k < depth; k += 4, bytes += kVectorBytes) {
    CATLASS_UNROLL
    for (int i = 0; i < 4; ++i) store(out + (k + i) * kLanes, decode<8>(bytes, i) - splat(128));
  }
}
