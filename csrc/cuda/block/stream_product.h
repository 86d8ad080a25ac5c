// Few rows times packed weights, at the speed of memory. A row's bits do not depend on the other rows.
#pragma once

#include "cuda/block/activations.h"
#include "cuda/block/weight.h"

namespace catlass::cuda {

// The epilogue of LinearArgs, from the first column of the parts on.
struct LinearOutput {
  const void* bias;
  const void* residual;
  void* y;
  int64_t width;
  DType type;  // of Y and the residual
  DType bias_type;
  Activation activation;
  int gated;
};

// Up to three parts, with equal bits. The activations are in the lanes' order.
void stream_product(const Turn& turn, const Activations& x, std::span<const Records> parts,
                    const LinearOutput& output);

}  // namespace catlass::cuda
