// The gated activation on its own.
#pragma once

#include "core/executor.h"
#include "core/tensor.h"
#include "ops/activation.h"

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

class GateKernel {
 public:
  virtual ~GateKernel() = default;
  virtual void run(const GateArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
