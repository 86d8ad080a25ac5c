// The CPU's own prefetcher does not follow short stretches that lie far apart, such as a head of each token.
#pragma once

#include "core/buffer.h"
#include "core/range.h"

namespace catlass::cpu {

inline void prefetch(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
}

// A line that another core has read must be taken from it before it can be written.
inline void prefetch_for_writing(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
#if defined(__x86_64__)
    // Every x86-64 CPU accepts this instruction, but compilers emit it only for some targets.
    asm volatile("prefetchw (%0)" : : "r"(static_cast<const char*>(start) + i));
#else
    __builtin_prefetch(static_cast<const char*>(start) + i, 1);
#endif
  }
}

// The columns of the output that a block will write, and of the residual that it will read. Each band of rows
// asks for its own while it is being multiplied.
struct BlockOutput {
  const void* y = nullptr;  // these two are of row 0, or null
  const void* residual = nullptr;
  int64_t row_bytes = 0;
  int64_t bytes = 0;

  void prefetch_rows(Range rows) const {
    for (int64_t row = rows.begin; y && row < rows.end; ++row) {
      prefetch_for_writing(static_cast<const char*>(y) + row * row_bytes, bytes);
      if (residual) prefetch(static_cast<const char*>(residual) + row * row_bytes, bytes);
    }
  }
};

}  // namespace catlass::cpu
