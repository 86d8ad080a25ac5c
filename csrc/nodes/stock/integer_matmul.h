// MatMulInteger, onnxruntime's fused forms of it, and our own, as general products with zero points.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

// The inputs of a product of 8-bit codes with the nodes around it. A may be floats that are not yet
// quantized. The last two say to which codes the product is rounded.
struct GroupPort {
  enum : size_t { kA, kB, kAScale, kBScale, kAZero, kBZero, kBias, kResidual, kYScale, kYZero, kCount };
};

// A group may multiply one A by so many weights, with an output for each, and then has no residual. Each
// weight has a set of ports. In the later sets only those of B and the bias are used.
constexpr size_t kMostGroupedWeights = 3;

// Such a group around a MatMulInteger, and around a MatMul between DequantizeLinear and QuantizeLinear nodes.
const OpDef& scaled_integer_matmul_op();
const OpDef& qdq_matmul_op();

}  // namespace catlass
