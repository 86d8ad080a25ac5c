// The gated activation on its own.
#pragma once

#include "ops/activation.h"
#include "ops/kernel.h"

namespace catlass {

// Y = act(gate) * up. The rows of those two are `stride` elements apart.
struct GateArgs {
  const void* gate;
  const void* up;
  DType type;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  Activation activation;
  void* y;
  DType y_type;
};

using GateKernel = Kernel<GateArgs>;

}  // namespace catlass
