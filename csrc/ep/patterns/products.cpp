// A matmul with the nodes that scale its weight.
#include "ep/patterns/match.h"
#include "nodes/stock/stock.h"

namespace catlass::ep {
namespace {

std::optional<Group> match_dequantized_weight(const GraphNode& node) {
  const MaybeNode source = made_by(node.input(1), "DequantizeLinear");
  if (!source || !node.input(1).only_user()) return {};
  for (const GraphValue& input : source->inputs()) {
    if (input.handle && !input.read().constant) return {};
  }
  // With quantized activations too, an integer product is faster.
  if (made_by(node.input(0), "DequantizeLinear")) return {};
  return Group{&dequantized_matmul_op(node.is("Gemm")),
               node,
               {*source},
               {node.input(0), source->input(0), node.input(2), source->input(1), source->input(2)}};
}

}  // namespace

std::optional<Group> match_product(const GraphNode& node) {
  if (node.is("MatMul") || node.is("Gemm")) return match_dequantized_weight(node);
  return {};
}

}  // namespace catlass::ep
