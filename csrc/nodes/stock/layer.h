// The op of a fused group around float matmuls. It has these steps, of which only the second is needed:
//   1. a layer norm
//   2. up to three matmuls of the same input, each with a bias. Either each has an output of its own, or they
//      go on through an activation, which may gate the second matmul or the second half of the first.
//   3. a last matmul with a bias
//   4. the sum with a residual, which may be the norm's output.
#pragma once

#include "nodes/op_def.h"

namespace catlass::layer {

// Each weight's bias is the input after it.
enum Input : size_t { kX, kWeight, kLastWeight = 7, kResidual = 9, kNormScale, kNormBias, kInputs };
constexpr size_t weight_input(size_t part) { return kWeight + 2 * part; }
// The outputs before it are the matmuls'.
constexpr size_t kNormOutput = LinearArgs::kMostParts;

// The attribute `gating` says what the activation's result is multiplied by.
enum Gating : int64_t { kNoGating, kSecondMatmul, kSecondHalf, kFirstHalf };

// It has the type of its first matmul.
const OpDef& op(bool gemm);

}  // namespace catlass::layer
