#pragma once

#include "ops/activation.h"

namespace catlass::cuda {

// The decoder ops' activations.
__device__ inline float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return x < 0 ? 0.0f : x;
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  const float slope = activation == Activation::kSilu ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
  return x / (1 + expf(-slope));
}

}  // namespace catlass::cuda
