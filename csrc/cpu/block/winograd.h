// A convolution with half the multiplications, by Winograd's F(4, 3) along the height.
//
// Each six rows of the input are mixed into six others, and each three rows of a filter too. Six convolutions
// of height 1 then give six rows, from which four of the output are mixed. All of that is in fp32.
#pragma once

#include "cpu/tile/tiles.h"
#include "ops/conv.h"
#include "ops/product.h"

namespace catlass::cpu {

// False, with nothing done, if this would not pay or could not be trusted.
bool convolve_by_winograd(const ConvArgs& args, const ProductKernel& kernel, const Tiles& tiles,
                          const Executor& executor);

}  // namespace catlass::cpu
