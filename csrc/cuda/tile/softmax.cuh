// The running softmax of a lane's two rows, over scores laid out as the tensor cores leave them.
#pragma once

#include "cuda/tile/elements.cuh"

namespace catlass::cuda {

constexpr float kLog2E = 1.4426950409f;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

class Softmax {
 public:
  __device__ Softmax(float scale, float softcap)
      : scale_(scale), softcap_(softcap), factor_((softcap > 0 ? softcap : fabsf(scale)) * kLog2E) {}

  // Row h sees the columns from seen[h].x up to seen[h].y, or all of them unless `masks`.
  template <int count>
  __device__ void weigh(float (&scores)[count], bool masks, const int2 (&seen)[2]) {
    if (softcap_ > 0) {
      const float twice = 2 * kLog2E * scale_ / softcap_;
#pragma unroll
      for (float& score : scores) score = 1 - __fdividef(2, fast_exp2(score * twice) + 1);
    } else if (scale_ < 0) {
#pragma unroll
      for (float& score : scores) score = -score;
    }
    if (masks) {
      const int own = threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int column = i / 4 * 8 + i % 2;
        if (column < seen[i % 4 / 2].x - own || column >= seen[i % 4 / 2].y - own) scores[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest[2] = {highest_[half], scores[2 * half]};
#pragma unroll
      for (int i = 0; i < count / 2; ++i)
        highest[i % 2] = fmaxf(highest[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
      const float top = across_lanes<Largest, 4>(fmaxf(highest[0], highest[1]));
      const float base = top == -INFINITY ? 0.0f : top * factor_;
      decay_[half] = top == highest_[half] ? 1.0f : fast_exp2(highest_[half] * factor_ - base);
      highest_[half] = top;
      float sums[2] = {total_[half] * decay_[half], 0};
#pragma unroll
      for (int i = 0; i < count / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        sums[i % 2] += score = fast_exp2(score * factor_ - base);
      }
      total_[half] = sums[0] + sums[1];
    }
  }

  // Brings sums under the earlier weights to the latest ones' scale.
  template <int count>
  __device__ void rescale(float (&sums)[count]) const {
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] *= decay_[i % 4 / 2];
  }

  // The factor that normalizes a row, and the base-2 logarithm of its weight. Every lane must call this.
  __device__ float2 close(int half) const {
    const float total = across_lanes<Sum, 4>(total_[half]);
    return total == 0 ? float2{0, -INFINITY} : float2{1 / total, highest_[half] * factor_ + log2f(total)};
  }

 private:
  float scale_, softcap_, factor_;
  float highest_[2] = {-INFINITY, -INFINITY}, total_[2] = {}, decay_[2];
};

}  // namespace catlass::cuda
