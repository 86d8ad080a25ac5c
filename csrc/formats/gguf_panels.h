// How the blocks of a GGUF type are packed into a panel, which is exactly 16 times their size.
//
// For each block along K, a panel has
//   the scales       16 of fp16, and then 16 minimums if the type has them; or 16 exponents (linear_tiles.h)
//   the sub-scales   each of their bytes as the file has it, for all 16 columns side by side
//   the codes        `bits` vectors for each 32 k, laid out as those of a rotated weight (rotated_panels.h).
#pragma once

#include <span>

#include "formats/gguf.h"
#include "formats/rotated_panels.h"

namespace catlass {

// What a WeightFormat knows of its GGUF type.
struct GgufLayout {
  static constexpr int kPlain = -1;

  GgufType type;
  int index;  // in TiledGgufTypes, or kPlain
  // Weight number k of a row of stored blocks.
  float (*value)(const uint8_t* row, int64_t k);
  // Packs a row as one column of a panel. Fails if a scale is not finite.
  void (*write)(const uint8_t* row, int64_t blocks, int column, uint8_t* panel);
};

std::span<const WeightFormat> gguf_formats();

// Where the parts of a packed block start.
template <class Type>
struct GgufPanel {
  static constexpr GgufType kType = Type::kType;
  using Codes = Rotated<kType.bits()>;

  static constexpr int kGroups = kType.size / kSubBlock;
  static constexpr int kMinimumsAt = 2 * kLanes;
  static constexpr int kSubScalesAt = kType.float_bytes() * kLanes;
  static constexpr int kCodesAt = kSubScalesAt + kType.sub_scale_bytes() * kLanes;
  static constexpr int kGroupBytes = Codes::Decoding::kBlockBytes;
  static constexpr int kBytes = kType.bytes * kLanes;
};

}  // namespace catlass
