// Runs a float product together with the ops that follow it, on each block of sums while that is in the
// cache.
#pragma once

#include "cpu/block/float_blocks.h"
#include "ops/chain.h"

namespace catlass::cpu {

// Both need blocks of one strip. The first also needs each half of the columns to be whole strips.
void run_chain(const FloatBlocks& grid, const GatedQuantize& chain, const Tiles& tiles,
               const Executor& executor);
void run_chain(const FloatBlocks& grid, const Routed& chain, const Tiles& tiles, const Executor& executor);

}  // namespace catlass::cpu
