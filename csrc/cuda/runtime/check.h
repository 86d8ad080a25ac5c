// Errors of the CUDA runtime, and sizes that kernels hold in 32 bits.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>

#include "core/error.h"

namespace catlass::cuda {

inline void check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) fail("CUDA failed while ", doing, ": ", cudaGetErrorString(error));
}

// Leaves room for a kernel to round the count up to its tiles.
inline int small(int64_t count, const char* what) {
  constexpr int64_t kMost = INT_MAX - (1 << 16);
  if (count > kMost) fail("there are ", count, " ", what, ", and the GPU's limit is ", kMost);
  return static_cast<int>(count);
}

template <class... Values>
bool aligned_to(uint64_t bytes, Values... values) {
  return ((uint64_t(values) | ...) & (bytes - 1)) == 0;
}

}  // namespace catlass::cuda
