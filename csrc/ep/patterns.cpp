#include "ep/patterns.h"

#include "ep/read.h"
#include "nodes/stock/stock.h"
#include "registry/suggest.h"

namespace catlass::ep {
namespace {

std::optional<GraphNode> only_user(const GraphNode& node, std::string_view op_type) {
  const auto user = node.outputs().at(0).only_user();
  return user && user->is(op_type) ? user : std::nullopt;
}

// The operand of a binary node that does not come from `previous`.
GraphValue other_input(const GraphNode& node, const GraphNode& previous) {
  return node.input(node.input(0).name() == previous.outputs().at(0).name() ? 1 : 0);
}

bool is_number_or_row(const GraphValue& value, int64_t columns) {
  const StaticInput input = value.read();
  return input.dtype == DType::kFloat32 && input.has_shape &&
         (input.shape.rank() == 0 || input.shape == Shape{1} || input.shape == Shape{columns});
}

// What quantize_dynamic writes: MatMulInteger, Cast, Mul by the scales, and often an Add of the bias.
std::optional<Group> match_scaled_integers(const GraphNode& node) {
  const StaticInput weight = node.input(1).read();
  const auto cast = only_user(node, "Cast");
  const auto scale = cast ? only_user(*cast, "Mul") : std::nullopt;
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
  if (const auto product = group.inputs[3].producer();
      product && product->is("Mul") && group.inputs[3].only_user() &&
      is_number_or_row(product->input(0), 1) && is_number_or_row(product->input(1), weight.shape[1])) {
    group.others.push_back(*product);
    group.inputs[2] = product->input(0);
    group.inputs[3] = product->input(1);
  }
  const auto add = only_user(*scale, "Add");
  // A computed bias could depend on this group through other nodes.
  if (add && other_input(*add, *scale).read().constant &&
      is_number_or_row(other_input(*add, *scale), weight.shape[1])) {
    group.others.push_back(*add);
    group.inputs.push_back(other_input(*add, *scale));
  }
  return group;
}

std::optional<Group> match_dequantized_weight(const GraphNode& node) {
  const auto source = node.input(1).producer();
  if (!source || !source->is("DequantizeLinear") || !node.input(1).only_user()) return {};
  for (const GraphValue& input : source->inputs()) {
    if (input.handle && !input.read().constant) return {};
  }
  // With quantized activations too, onnxruntime has a faster integer form.
  if (const auto other = node.input(0).producer(); other && other->is("DequantizeLinear")) return {};
  return Group{&dequantized_matmul_op(node.is("Gemm")),
               node,
               {*source},
               {node.input(0), source->input(0), node.input(2), source->input(1), source->input(2)}};
}

}  // namespace

Node Group::read() const {
  Node node;
  node.name = main.name();
  for (const GraphValue& input : inputs) {
    node.inputs.push_back(input.read());
    // Kernel creation does not see these as constants, so a weight would be packed again on every run.
    if (!op->is_ours() && input.is_outer_constant()) decline("it uses a constant of an outer graph");
  }
  for (const GraphValue& output : main.outputs()) {
    node.outputs.push_back(output.name());
    node.output_types.push_back(output.read().dtype);
  }
  if (op == &scaled_integer_matmul_op()) node.output_types = {DType::kFloat32};

  std::vector<std::string> known;
  for (const AttributeDef& def : op->attributes) {
    const OrtOpAttr* stored = main.attribute(def.name);
    for (const GraphNode& other : others) stored = stored ? stored : other.attribute(def.name);
    node.attributes[def.name] = read_attribute(*main.api, def, stored);
    known.emplace_back(def.name);
  }
  // A newer attribute of a stock op may change its result, and onnxruntime lets any through on our own ops.
  for (const std::string& name : main.attribute_names()) {
    if (node.attributes.contains(name)) continue;
    if (op->is_ours()) fail("unknown attribute '", name, "'; ", suggest(name, known));
    decline("attribute ", name, " is not supported");
  }
  return node;
}

std::optional<Group> match_pattern(const GraphNode& node) {
  if (node.is("MatMulInteger")) return match_scaled_integers(node);
  if (node.is("MatMul") || node.is("Gemm")) return match_dequantized_weight(node);
  return {};
}

}  // namespace catlass::ep
