// Which block of threads takes which rows and keys.
#pragma once

#include "cuda/block/attention.h"

namespace catlass::cuda {

// Keys are split only so far as that fills `multiprocessors`; with 0, never.
Work plan_attention(const AttentionArgs& args, int multiprocessors);

}  // namespace catlass::cuda
