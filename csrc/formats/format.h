// A weight format says how a quantized weight's codes stand for numbers:
//   weight = level(code) * scale, or for integers, (code - zero point) * scale.
//
// Each format is a struct in a file of this folder, and is listed in all.h. It has
//   kFormat    its description, a WeightFormat
//   Decoding   a struct that tells a tile how to read the packed codes. Formats that pack alike share one.
//     kBits          of a packed code
//     kIsInteger     if so, the int8 tiles can also multiply it
//     kLevelFactor   what the result of `levels` must still be multiplied by
//     levels<V>      the levels of k number i of one 64-byte vector, for all 16 columns. V has the tile's
//     vector
//                    functions, which cpu/tile/generic/quantized.inl lists under Lanes.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace catlass {

// How codes are packed into a vector of 64 bytes, which holds 32 / bits consecutive k of 16 columns.
struct PanelLayout {
  int bits;
  // From one word for each column, with its first k in the lowest bits.
  void (*write)(const uint32_t* words, uint8_t* vector);
  // One column's first 16 codes, from consecutive vectors.
  void (*read)(const uint8_t* vectors, int column, uint8_t* codes);
};

// A node's tensors tell its format, so no two formats may agree in code_type, bits, has_e8m0_scales and
// is_rotated.
struct WeightFormat {
  const char* name;
  DType code_type;           // of the tensor that holds the codes
  int bits;                  // of a code in that tensor; unless it is rotated, 2, 4 or 8
  bool has_e8m0_scales;      // bytes that stand for powers of two, and not floats
  float (*level)(int code);  // null for integers
  const PanelLayout* layout;
  // For a format whose tile reads a NaN code as a number. A block that holds one gets a NaN scale.
  bool (*holds_nan)(const uint8_t* codes, int64_t count) = nullptr;
  bool is_rotated = false;  // see rotated.h; these have no layout and no Decoding, but tiles of their own

  constexpr bool is_integer() const { return level == nullptr && !is_rotated; }
};

}  // namespace catlass
