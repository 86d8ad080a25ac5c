// Products of 8-bit codes with the nodes around them, as onnxruntime's quantizers write them.
#pragma once

#include "ep/patterns/tail.h"

namespace catlass::ep {

// The group around a MatMulInteger, or around a MatMul whose operands are both dequantized.
std::optional<Group> match_integer_product(const GraphNode& node, const MayJoin& may_join);

}  // namespace catlass::ep
