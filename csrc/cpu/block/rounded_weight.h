// Rounds a float weight as the option `weights` asks.
#pragma once

#include <string>

#include "cpu/tile/tiles.h"
#include "ops/precision.h"
#include "ops/weight.h"

namespace catlass::cpu {

// Why a float weight must stay as it is stored, or nothing. `k` is the length of its sums.
std::string why_not_rounded(const Tensor& weight, int64_t k, Precision precision);

// A view that owns its data. The integer precisions give rotated weights, the same on every instruction set.
WeightView round_weight(const WeightView& floats, Precision precision, const Tiles& tiles);

}  // namespace catlass::cpu
