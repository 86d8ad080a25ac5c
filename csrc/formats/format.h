// A weight format says how a quantized weight's codes stand for numbers:
//   weight = level(code) * scale, or for integers, (code - zero point) * scale.
//
// Each format is a struct in a file of this folder, and is listed in all.h. The struct has
//   kFormat    its description, a WeightFormat
//   Decoding   a struct that tells a tile how to read the packed codes. Formats that pack alike share one.
//     kBits          the size of a packed code
//     kIsInteger     whether the codes are integers, which have a zero point
//     kLevelFactor   what the result of `levels` must still be multiplied by
//     levels<V>      decodes the i-th k of one vector, for all 16 columns. V holds the functions that it may
//                    call, which cpu/tile/generic/quantized.inl lists under Lanes.
// Rotated formats are multiplied as integers, and have a Decoding of another form (rotated_panels.h).
#pragma once

#include <cstdint>

#include "core/dtype.h"

#define CATLASS_INLINE [[gnu::always_inline]] inline

namespace catlass {

// On every instruction set, a vector has 16 lanes of 32 bits. A weight's panel has a column for each lane.
constexpr int kLanes = 16;
constexpr int kVectorBytes = 4 * kLanes;

// How codes are packed into one vector, which holds 32 / bits consecutive k of 16 columns.
struct PanelLayout {
  int bits;
  // Packs one word for each column. A word has its first k in the lowest bits.
  void (*write)(const uint32_t* words, uint8_t* vector);
  // Reads one column's first 16 codes from consecutive vectors.
  void (*read)(const uint8_t* vectors, int column, uint8_t* codes);
};

// How a rotated weight is packed. `column` points to a column's word in the first vector of its panel, and
// `blocks` is the number of blocks of 32 k in a row.
struct RotatedLayout {
  // Packs the codes and sub-scales of one row of the tensor.
  void (*write)(const uint8_t* row, int64_t blocks, uint8_t* column);
  // Reads one block's 32 levels, times their sub-scale.
  void (*read)(const uint8_t* column, int64_t blocks, int64_t block, float* levels);
};

struct GgufLayout;  // gguf_panels.h

// A node's tensors tell its format, so no two formats may agree in code_type, bits, has_e8m0_scales and
// is_rotated.
struct WeightFormat {
  const char* name;
  DType code_type;                     // of the tensor that holds the codes
  int bits;                            // of a code in that tensor; 2, 4 or 8 unless the format is rotated
  bool has_e8m0_scales = false;        // the scales are bytes that stand for powers of two, and not floats
  float (*level)(int code) = nullptr;  // null for integers
  const PanelLayout* layout = nullptr;
  // For a format whose tile reads a NaN code as a number. A block that holds a NaN gets a NaN scale.
  bool (*holds_nan)(const uint8_t* codes, int64_t count) = nullptr;
  bool is_rotated = false;
  const RotatedLayout* rotated_layout = nullptr;  // in place of `layout`
  const GgufLayout* gguf = nullptr;  // likewise, for a type of GGUF, whose blocks hold their own scales

  constexpr bool is_integer() const { return level == nullptr && !is_rotated; }
  constexpr bool is_e2m1() const { return has_e8m0_scales && bits == 4; }
};

}  // namespace catlass
