// The epilogue as a pass of its own.
#pragma once

#include "cuda/runtime/queue.h"

namespace catlass::cuda {

// Y = act(gate) * up + residual, where `up` and the residual may be null. The residual is laid out like Y.
void finish(const Turn& turn, const GateArgs& args, const void* residual);

}  // namespace catlass::cuda
