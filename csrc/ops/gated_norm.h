// An RMS norm of each group of a row, with a gate. All is fp32.
#pragma once

#include "ops/activation.h"
#include "ops/kernel.h"

namespace catlass {

// y = norm(x) * weight * act(gate), or with `gates_first`, norm(x * act(gate)) * weight.
struct GatedNormArgs {
  int64_t rows;
  int64_t groups;
  int64_t size;  // of a group
  const float* x;
  const float* gate;
  int64_t gate_stride;  // between rows
  const float* weight;
  int64_t weight_stride;  // between groups
  float epsilon;
  Activation activation;
  bool gates_first;
  float* y;
};

using GatedNormKernel = Kernel<GatedNormArgs>;

}  // namespace catlass
