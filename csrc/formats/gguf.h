// The block types of GGUF files, as a file stores them. gguf_panels.h has their packed form, and
// custom_ops/_formats/gguf.py has their twins.
//
// A block holds 32 or 256 consecutive weights of a row, in sub-blocks of 16 or 32:
//   weight = scale * sub-scale * level(code) + minimum * sub-minimum.
// The scale and the minimum are floats of the whole block. The sub-scale and the sub-minimum are small
// integers of a sub-block, and are 1 in a type that has none.
#pragma once

#include <span>

#include "formats/mxfp4.h"

namespace catlass {

// Bit fields, from byte `offset` on. Each `run` fields lie in consecutive bytes, and the next `run` take the
// next higher bits of the same bytes until those are full.
struct GgufPlane {
  int offset = 0;
  int width = 0;  // 0 for a plane that is not used
  int run = 1;

  CATLASS_INLINE constexpr int byte(unsigned index) const {
    return offset + index / (run * 8 / width) * run + index % run;
  }
  CATLASS_INLINE constexpr int shift(unsigned index) const { return index / run % (8 / width) * width; }
  CATLASS_INLINE constexpr uint8_t mask() const { return (1 << width) - 1; }

  // Byte is a uint8_t, or a vector with that byte of each of 16 blocks.
  template <class Byte>
  CATLASS_INLINE Byte read(const Byte* bytes, unsigned index) const {
    return bytes[byte(index)] >> shift(index) & mask();
  }
};

struct GgufType {
  static constexpr int kAbsent = -1;

  const char* name;
  int size;                             // of a block, in weights
  int bytes;                            // of a block
  GgufPlane low;                        // the low bits of each code
  GgufPlane high = {};                  // its other bits
  int centre = 0;                       // the code of level 0
  std::span<const int8_t> levels = {};  // a table of 16, in place of a centre
  int scale_at = 0;                     // this and the next are fp16, or the scale is e8m0
  int minimum_at = kAbsent;
  int sub_block = 32;
  int sub_scales_at = 0;
  bool has_e8m0_scale = false;
  // A node's tensor tells its type by the bytes of a block. Where two types have as many, this tells them
  // apart.
  DType tensor_type = DType::kUint8;

  CATLASS_INLINE constexpr int bits() const { return low.width + high.width; }
  consteval bool has_table() const { return !levels.empty(); }
  CATLASS_INLINE constexpr bool has_minimum() const { return minimum_at != kAbsent; }
  CATLASS_INLINE constexpr int float_bytes() const { return has_e8m0_scale ? 1 : has_minimum() ? 4 : 2; }
  CATLASS_INLINE constexpr int sub_scale_bytes() const { return bytes - float_bytes() - size * bits() / 8; }
};

// Each type is a struct with its description kType. If it has sub-scales or sub-minimums, it also has the
// functions sub_scale and sub_minimum, which read number `index` from the bytes at `sub_scales_at`, as an
// int8.

inline constexpr int8_t kNonlinearLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};

struct Q4_0 {
  static constexpr GgufType kType = {.name = "Q4_0", .size = 32, .bytes = 18, .low = {2, 4, 16}, .centre = 8};
};

struct Q4_1 {
  static constexpr GgufType kType = {
      .name = "Q4_1", .size = 32, .bytes = 20, .low = {4, 4, 16}, .minimum_at = 2};
};

struct Q5_0 {
  static constexpr GgufType kType = {
      .name = "Q5_0", .size = 32, .bytes = 22, .low = {6, 4, 16}, .high = {2, 1, 1}, .centre = 16};
};

struct Q5_1 {
  static constexpr GgufType kType = {
      .name = "Q5_1", .size = 32, .bytes = 24, .low = {8, 4, 16}, .high = {4, 1, 1}, .minimum_at = 2};
};

// The file has signed bytes, and we flip their top bits to get codes.
struct Q8_0 {
  static constexpr GgufType kType = {
      .name = "Q8_0", .size = 32, .bytes = 34, .low = {2, 8, 32}, .centre = 128};
};

struct Q2_K {
  static constexpr GgufType kType = {.name = "Q2_K",
                                     .size = 256,
                                     .bytes = 84,
                                     .low = {16, 2, 32},
                                     .scale_at = 80,
                                     .minimum_at = 82,
                                     .sub_block = 16};

  template <class Byte>
  CATLASS_INLINE static Byte sub_scale(const Byte* bytes, unsigned index) {
    return bytes[index] & 15;
  }
  template <class Byte>
  CATLASS_INLINE static Byte sub_minimum(const Byte* bytes, unsigned index) {
    return -(bytes[index] >> 4);
  }
};

struct Q3_K {
  static constexpr GgufType kType = {.name = "Q3_K",
                                     .size = 256,
                                     .bytes = 110,
                                     .low = {32, 2, 32},
                                     .high = {0, 1, 32},
                                     .centre = 4,
                                     .scale_at = 108,
                                     .sub_block = 16,
                                     .sub_scales_at = 96};

  template <class Byte>
  CATLASS_INLINE static Byte sub_scale(const Byte* bytes, unsigned index) {
    return (GgufPlane{0, 4, 8}.read(bytes, index) | GgufPlane{8, 2, 4}.read(bytes, index) << 4) - 32;
  }
};

// Eight sub-scales and eight sub-minimums of 6 bits. The first four of each have a byte of their own. The
// others have a nibble of the last four bytes, and the top bits of those eight.
struct SixBitPairs {
  template <class Byte>
  CATLASS_INLINE static Byte sub_scale(const Byte* bytes, unsigned index) {
    if (index < 4) return bytes[index] & 63;
    return (bytes[index + 4] & 15) | (bytes[index - 4] >> 2 & 48);
  }
  template <class Byte>
  CATLASS_INLINE static Byte sub_minimum(const Byte* bytes, unsigned index) {
    if (index < 4) return -(bytes[index + 4] & 63);
    return -(bytes[index + 4] >> 4 | (bytes[index] >> 2 & 48));
  }
};

struct Q4_K : SixBitPairs {
  static constexpr GgufType kType = {
      .name = "Q4_K", .size = 256, .bytes = 144, .low = {16, 4, 32}, .minimum_at = 2, .sub_scales_at = 4};
};

struct Q5_K : SixBitPairs {
  static constexpr GgufType kType = {.name = "Q5_K",
                                     .size = 256,
                                     .bytes = 176,
                                     .low = {48, 4, 32},
                                     .high = {16, 1, 32},
                                     .minimum_at = 2,
                                     .sub_scales_at = 4};
};

struct Q6_K {
  static constexpr GgufType kType = {.name = "Q6_K",
                                     .size = 256,
                                     .bytes = 210,
                                     .low = {0, 4, 64},
                                     .high = {128, 2, 32},
                                     .centre = 32,
                                     .scale_at = 208,
                                     .sub_block = 16,
                                     .sub_scales_at = 192};

  template <class Byte>
  CATLASS_INLINE static Byte sub_scale(const Byte* bytes, unsigned index) {
    return bytes[index];
  }
};

struct Iq4Nl {
  static constexpr GgufType kType = {.name = "IQ4_NL",
                                     .size = 32,
                                     .bytes = 18,
                                     .low = {2, 4, 16},
                                     .levels = kNonlinearLevels,
                                     .tensor_type = DType::kInt8};
};

struct Iq4Xs {
  static constexpr GgufType kType = {.name = "IQ4_XS",
                                     .size = 256,
                                     .bytes = 136,
                                     .low = {8, 4, 16},
                                     .levels = kNonlinearLevels,
                                     .sub_scales_at = 2};

  template <class Byte>
  CATLASS_INLINE static Byte sub_scale(const Byte* bytes, unsigned index) {
    return (GgufPlane{2, 4, 1}.read(bytes, index) | GgufPlane{0, 2, 1}.read(bytes, index) << 4) - 32;
  }
};

// The levels are twice the values of e2m1, and the scale is half its power of two.
struct GgufMxfp4 {
  static constexpr GgufType kType = {.name = "MXFP4",
                                     .size = 32,
                                     .bytes = 17,
                                     .low = {1, 4, 16},
                                     .levels = Mxfp4::kDoubledLevels,
                                     .has_e8m0_scale = true};
};

template <class... Types>
struct GgufTypeList {
  // Calls use(type) with type number `index`.
  template <class Use>
  CATLASS_INLINE static void with_type(int index, Use use) {
    int position = 0;
    ((position++ == index ? use(Types()) : void()), ...);
  }
};

// These have a tile of their own.
using TiledGgufTypes = GgufTypeList<Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Iq4Nl, Iq4Xs>;
// These hold just what our formats int4, int8 and mxfp4 do, and are packed as those.
using PlainGgufTypes = GgufTypeList<Q4_0, Q8_0, GgufMxfp4>;

}  // namespace catlass
