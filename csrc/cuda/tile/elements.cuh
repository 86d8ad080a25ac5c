// Elements of any float type, and reductions over a warp or a block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"
#include "cuda/tile/async.cuh"

namespace catlass::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Tells the compiler that a value is the same for a whole warp, which frees registers and instructions.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline float load_float(const void* data, DType type, int64_t index) {
  if (type == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (type == DType::kFloat16) return __half2float(static_cast<const __half*>(data)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
}

// 0 for a tensor that was left out.
__device__ inline float load_optional(const void* data, DType type, int64_t index) {
  return data ? load_float(data, type, index) : 0.0f;
}

__device__ inline void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (type == DType::kFloat16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  }
}

template <DType type>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (type == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Eight neighbours in a row, which make 16 bytes once they are narrowed.
struct Chunk {
  static constexpr int kSize = 8;

  // Elements from `count` on are zeros.
  __device__ static Chunk load(const void* data, DType type, int64_t first, int64_t count) {
    const float* floats = static_cast<const float*>(data) + first;
    if (type == DType::kFloat32 && count >= kSize && reinterpret_cast<uintptr_t>(floats) % 16 == 0) {
      const float4 low = reinterpret_cast<const float4*>(floats)[0],
                   high = reinterpret_cast<const float4*>(floats)[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kSize; ++i) chunk.values[i] = i < count ? load_float(data, type, first + i) : 0.0f;
    return chunk;
  }

  __device__ void store(void* data, DType type, int64_t first, int64_t count) const {
    float* floats = static_cast<float*>(data) + first;
    if (type == DType::kFloat32 && count >= kSize && reinterpret_cast<uintptr_t>(floats) % 16 == 0) {
      reinterpret_cast<float4*>(floats)[0] = {values[0], values[1], values[2], values[3]};
      reinterpret_cast<float4*>(floats)[1] = {values[4], values[5], values[6], values[7]};
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) store_float(data, type, first + i, values[i]);
    }
  }

  // The rotation of formats/rotated.h. Eight neighbouring lanes hold a group, and must all call this.
  __device__ void rotate() {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (float& value : values) value *= 0.125f;
#pragma unroll
    for (int distance = 1; distance < kSize; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i & distance) continue;
        const float low = values[i], high = values[i + distance];
        values[i] = low + high;
        values[i + distance] = low - high;
      }
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
      for (float& value : values)
        value = __shfl_xor_sync(0xffu << (lane & 24), value, distance) + (lane & distance ? -value : value);
    }
  }

  template <DType type>
  __device__ uint4 narrowed(float factor = 1) const {
    const auto pair = [&](int i) { return pack_pair<type>(values[i] * factor, values[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  float values[kSize];
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
// Passes over a NaN.
struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each run of `lanes` neighbours.
template <class Join, int lanes = kWarp>
__device__ float across_lanes(float value) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = Join()(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Every thread gets the result. Joining 0 must change nothing.
template <class Join>
__device__ float across_block(float value) {
  __shared__ float by_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = across_lanes<Join>(value);
  if (lane == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarp ? by_warp[lane] : 0.0f;
  __syncthreads();
  return across_lanes<Join>(value);
}

// The power of two that brings `largest` just under 2^top. Its inverse is a normal float too.
__device__ inline float normalizer(float largest, int top) {
  const int exponent = static_cast<int>(__float_as_uint(largest) >> 23) - 127;
  return largest == 0 || exponent == 128 ? 1.0f : __int_as_float((127 + min(top - 1 - exponent, 126)) << 23);
}

// Enough for one thread to each item, in whole warps.
inline unsigned threads_for(int64_t items, unsigned most = 1024) {
  return items >= most ? most
                       : static_cast<unsigned>(items > 0 ? (items + kWarp - 1) / kWarp * kWarp : kWarp);
}

}  // namespace catlass::cuda
