// Packs a rotated weight, and reads it back.
//
// A panel has 16 fp32 scales, then a vector for each 8 blocks with the codes of their sub-scales in the
// nibbles of each column's word, and then `bits` vectors for each block of 32 k. At 8 bits there are no
// sub-scales.
#pragma once

#include "cpu/block/panels.h"

namespace catlass::cpu {

WeightPtr pack_rotated(const WeightView& weight, Lifetime lifetime);

// `depth` is in whole blocks.
RotatedRun rotated_run(const Panels& weight, Range panels, Range depth);

// K floats in the original basis.
void read_rotated_row(const Panels& weight, int64_t row, const Tiles& tiles, float* out);

}  // namespace catlass::cpu
