// The gated activation on its own.
#pragma once

#include "core/executor.h"
#include "core/tensor.h"
#include "ops/activation.h"

namespace catlass {

// Y = act(gate) * up, in the type of both.
struct GateArgs {
  Tensor gate;
  Tensor up;
  Activation activation = Activation::kSilu;
  void* y = nullptr;

  void check() const {
    if (gate.shape != up.shape)
      fail("gate has shape ", gate.shape, " and up ", up.shape, "; they must agree");
  }
};

class GateKernel {
 public:
  virtual ~GateKernel() = default;
  virtual void run(const GateArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
