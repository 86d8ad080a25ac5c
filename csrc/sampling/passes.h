// The vectorised passes over a row of logits. Each instruction set fills the table from passes.inl.
//
// All of them give the same bits: no multiplication is fused, and sums keep 16 lanes whatever the registers'
// width. The passes take any count, and read nothing past it.
#pragma once

#include <string_view>

#include "sampling/noise.h"

namespace catlass::sampling {

// Logits are screened in blocks of this many.
constexpr int64_t kBlock = 64;

// Turns a logit into (logit - largest) * scale, the logarithm of its weight. `scale` is 1 / temperature.
struct Scaling {
  float largest;
  float scale;
};

// Which values to keep, compared with a pivot.
enum class Side { kBelow, kAtLeast, kAbove };

struct Passes {
  // Writes each block's largest logit. Returns the largest of all, or NaN if any logit is NaN.
  float (*block_maxima)(const float* logits, int64_t count, float* maxima);
  // Copies the logits, with -inf for each token whose bit is clear. `out` holds whole blocks.
  void (*mask)(const float* logits, int64_t count, const uint8_t* bits, float* out);
  // The sum of the logits' weights, within a relative 1e-6.
  double (*total_weight)(const float* logits, int64_t count, Scaling scaling);
  // Copies the values on one side of the pivot in order, and returns their number. `out` holds whole blocks,
  // and may be `values`.
  int64_t (*keep)(const float* values, int64_t count, Side side, float pivot, float* out);
  // For one block, writes a number that is at least each token's scaled logit plus noise, and far cheaper.
  // Tokens with logits below `floor` get -inf. Returns the largest.
  float (*score_bounds)(const float* logits, int64_t count, int32_t first_token, float floor, Scaling scaling,
                        const Noise& noise, float (&bounds)[kBlock]);
};

extern const Passes kPortablePasses;
extern const Passes kAvx2Passes;
extern const Passes kAvx512Passes;
extern const Passes kNeonPasses;

// Takes the values of the option `isa`.
const Passes& passes_for(std::string_view isa);

}  // namespace catlass::sampling
