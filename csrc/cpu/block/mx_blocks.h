// Rounds floats to MX codes, with an e8m0 scale for each 32.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/tile/tiles.h"

namespace catlass::cpu {

// For up to 512 values, from the start of a block on. Two codes of 4 bits share a byte.
inline void quantize_mx(const float* values, int64_t count, DType element, const Tiles& tiles, uint8_t* out,
                        uint8_t* scales) {
  uint8_t codes[kMxCoarseBlock];
  std::memset(codes, 0, round_up(count, 2));
  for (int64_t first = 0; first < count; first += kMxBlock, ++scales) {
    const int64_t size = std::min<int64_t>(kMxBlock, count - first);
    const float largest = tiles.largest_magnitude(values + first, DType::kFloat32, size);
    *scales = kMxNan;
    if (!std::isfinite(largest)) continue;
    *scales = static_cast<uint8_t>(
        std::max((std::bit_cast<int32_t>(largest) >> 23) - narrow_format(element).top_exponent, 0));
    tiles.narrow_codes(values + first, widen_e8m0(*scales), element, size, codes + first);
  }
  if (bits_of(element) == 8) return void(std::memcpy(out, codes, count));
  for (int64_t i = 0; i < ceil_div(count, 2); ++i) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

}  // namespace catlass::cpu
