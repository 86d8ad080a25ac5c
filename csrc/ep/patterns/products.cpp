// A matmul with the nodes that scale its weight or its result.
#include "ep/patterns/match.h"
#include "nodes/stock/stock.h"

namespace catlass::ep {
namespace {

bool is_number_or_row(const GraphValue& value, int64_t columns) {
  const StaticInput input = value.read();
  return input.dtype == DType::kFloat32 && input.has_shape &&
         (input.shape.rank() == 0 || input.shape == Shape{1} || input.shape == Shape{columns});
}

// What quantize_dynamic writes: MatMulInteger, Cast, Mul by the scales, and often an Add of the bias.
std::optional<Group> match_scaled_integers(const GraphNode& node) {
  const StaticInput weight = node.input(1).read();
  const auto cast = used_only_by(node, "Cast");
  const auto scale = used_only_by(cast, "Mul");
  if (weight.shape.rank() != 2 || !scale || !is_number_or_row(other_input(*scale, *cast), weight.shape[1]))
    return {};
  Group group = {&scaled_integer_matmul_op(),
                 node,
                 {*cast, *scale},
                 {node.input(0),
                  node.input(1),
                  {node.api, nullptr},
                  other_input(*scale, *cast),
                  node.input(2),
                  node.input(3)}};
  // The scale is in turn the product of the activations' and the weight's.
  const MaybeNode product = made_by(group.inputs[3], "Mul");
  if (product && group.inputs[3].only_user() && is_number_or_row(product->input(0), 1) &&
      is_number_or_row(product->input(1), weight.shape[1])) {
    group.others.push_back(*product);
    group.inputs[2] = product->input(0);
    group.inputs[3] = product->input(1);
  }
  const auto add = used_only_by(scale, "Add");
  // A computed bias could depend on this group through other nodes.
  if (add && other_input(*add, *scale).read().constant &&
      is_number_or_row(other_input(*add, *scale), weight.shape[1])) {
    group.others.push_back(*add);
    group.inputs.push_back(other_input(*add, *scale));
  }
  return group;
}

std::optional<Group> match_dequantized_weight(const GraphNode& node) {
  const MaybeNode source = made_by(node.input(1), "DequantizeLinear");
  if (!source || !node.input(1).only_user()) return {};
  for (const GraphValue& input : source->inputs()) {
    if (input.handle && !input.read().constant) return {};
  }
  // With quantized activations too, onnxruntime has a faster integer form.
  if (made_by(node.input(0), "DequantizeLinear")) return {};
  return Group{&dequantized_matmul_op(node.is("Gemm")),
               node,
               {*source},
               {node.input(0), source->input(0), node.input(2), source->input(1), source->input(2)}};
}

}  // namespace

std::optional<Group> match_product(const GraphNode& node) {
  if (node.is("MatMulInteger")) return match_scaled_integers(node);
  if (node.is("MatMul") || node.is("Gemm")) return match_dequantized_weight(node);
  return {};
}

}  // namespace catlass::ep
