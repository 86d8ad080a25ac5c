// The CPU's own prefetcher does not follow short stretches that lie far apart, such as one head of each
// token.
#pragma once

#include "core/buffer.h"

namespace catlass::cpu {

inline void prefetch_floats(const float* start, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(start + i, 0, 2);
}

}  // namespace catlass::cpu
