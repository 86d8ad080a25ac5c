#include "ep/patterns/integers.h"

#include <cmath>

#include "nodes/stock/stock.h"

namespace catlass::ep {
namespace {

// The ports of scaled_integer_matmul_op and qdq_matmul_op.
enum : size_t { kA, kB, kAScale, kBScale, kAZero, kBZero, kBias, kResidual, kYScale, kYZero, kPorts };

Group group_of(const OpDef& op, const GraphNode& main) {
  return {&op, main, {}, std::vector(kPorts, GraphValue{main.api, nullptr}), Attributes{}};
}

bool is_number_or_row(const GraphValue& value, int64_t columns) {
  const StaticInput input = value.read();
  return input.dtype == DType::kFloat32 && input.has_shape &&
         (input.shape.rank() == 0 || input.shape == Shape{1} || input.shape == Shape{columns});
}

// Takes in the bias, the activation and the residual that follow the node `last`.
void add_tail(Group& group, const GraphNode& last, int64_t columns, const MayJoin& may_join) {
  Tail tail(last.output(), columns, may_join);
  tail.take_bias();
  tail.take_activation();
  tail.take_residual();
  group.others.insert(group.others.end(), tail.nodes.begin(), tail.nodes.end());
  group.inputs[kBias] = tail.bias;
  group.inputs[kResidual] = tail.residual;
  group.attributes = {{"activation", std::string(kActivationNames[static_cast<int>(tail.activation)])}};
  group.outputs = {tail.output};
}

// Takes in the DynamicQuantizeLinear that makes A, if only this group reads its three outputs.
void add_dynamic_quantization(Group& group, const MayJoin& may_join) {
  const MaybeNode quantize = made_by(group.inputs[kA], "DynamicQuantizeLinear");
  if (!quantize || !may_join(*quantize)) return;
  const std::vector outputs = {group.inputs[kA], group.inputs[kAScale], group.inputs[kAZero]};
  const auto has_one_user = [](const GraphValue& value) { return value.only_user().has_value(); };
  if (quantize->outputs() != outputs || !std::ranges::all_of(outputs, has_one_user)) return;
  group.others.push_back(*quantize);
  group.inputs[kA] = quantize->input(0);
  group.inputs[kAScale].handle = nullptr;
  group.inputs[kAZero].handle = nullptr;
}

bool has_constant_bytes(const GraphValue& value) {
  const DType type = value.declared().dtype;
  return value.is_constant() && (type == DType::kInt8 || type == DType::kUint8);
}

// Whether a QuantizeLinear or DequantizeLinear has 8-bit codes and constant fp32 scales, without blocks.
bool is_plain(const GraphNode& node) {
  const auto is_known = [&](const std::string& name) {
    return name == "axis" || name == "saturate" || node.integer(name.c_str(), 0) == 0;
  };
  const GraphValue scale = node.input(1);
  return scale.is_constant() && scale.declared().dtype == DType::kFloat32 &&
         has_constant_bytes(node.input(2)) &&
         node.input(2).read().shape.count() == scale.read().shape.count() &&
         std::ranges::all_of(node.attribute_names(), is_known);
}

bool has_one_scale(const MaybeNode& node) {
  const float scale = node && is_plain(*node) ? constant_number(node->input(1)).value_or(0) : 0;
  return scale > 0 && std::isfinite(scale);
}

// Whether two such nodes only round floats to the levels of their codes.
bool is_round_trip(const MaybeNode& quantize, const MaybeNode& dequantize) {
  if (!has_one_scale(quantize) || !has_one_scale(dequantize) || !quantize->output().only_user()) return false;
  const auto zero_point = [](const GraphNode& node) {
    return *static_cast<const uint8_t*>(node.input(2).read().data);
  };
  return quantize->input(0).declared().dtype == DType::kFloat32 &&
         constant_number(quantize->input(1)) == constant_number(dequantize->input(1)) &&
         zero_point(*quantize) == zero_point(*dequantize);
}

// Whether a node lies between codes on all sides. onnxruntime may run it on those codes, if we leave it its
// DequantizeLinear and QuantizeLinear nodes.
bool is_between_codes(const MaybeNode& node) {
  const auto is_dequantized = [](const GraphValue& input) {
    return !is_float(input.declared().dtype) || made_by(input, "DequantizeLinear");
  };
  return used_only_by(node, "QuantizeLinear") && std::ranges::all_of(node->inputs(), is_dequantized);
}

// Takes in the QuantizeLinear behind the product, and where floats are wanted again, the nodes behind that.
void add_rounded_tail(Group& group, int64_t columns, const MayJoin& may_join) {
  const MaybeNode quantize = used_only_by(group.main, "QuantizeLinear");
  if (!has_one_scale(quantize)) return add_tail(group, group.main, columns, may_join);
  group.others.push_back(*quantize);
  group.inputs[kYScale] = quantize->input(1);
  group.inputs[kYZero] = quantize->input(2);
  group.outputs = {quantize->output()};
  const MaybeNode dequantize = used_only_by(quantize, "DequantizeLinear");
  if (!is_round_trip(quantize, dequantize) || is_between_codes(dequantize->output().only_user())) return;
  group.others.push_back(*dequantize);
  add_tail(group, *dequantize, columns, may_join);
}

// DynamicQuantizeLinear, MatMulInteger, Cast, and a Mul by the product of the two scales.
std::optional<Group> match_scaled_integers(const GraphNode& node, const MayJoin& may_join) {
  const Shape weight = node.input(1).read().shape;
  const MaybeNode cast = used_only_by(node, "Cast");
  const MaybeNode scaled = used_only_by(cast, "Mul");
  if (weight.rank() != 2 || !scaled) return {};
  const GraphValue scale = other_input(*scaled, *cast);
  if (!is_number_or_row(scale, weight[1])) return {};
  Group group = group_of(scaled_integer_matmul_op(), node);
  group.others = {*cast, *scaled};
  group.inputs[kA] = node.input(0);
  group.inputs[kB] = node.input(1);
  group.inputs[kAZero] = node.input(2);
  group.inputs[kBZero] = node.input(3);
  group.inputs[kBScale] = scale;
  const MaybeNode product = made_by(scale, "Mul");
  if (product && scale.only_user() && is_number_or_row(product->input(0), 1) &&
      is_number_or_row(product->input(1), weight[1])) {
    group.others.push_back(*product);
    group.inputs[kAScale] = product->input(0);
    group.inputs[kBScale] = product->input(1);
    add_dynamic_quantization(group, may_join);
  }
  add_tail(group, *scaled, weight[1], may_join);
  return group;
}

// A MatMul of two DequantizeLinear nodes, with any round trips through codes before and behind it.
std::optional<Group> match_qdq_product(const GraphNode& node, const MayJoin& may_join) {
  const MaybeNode a = made_by(node.input(0), "DequantizeLinear");
  const MaybeNode b = made_by(node.input(1), "DequantizeLinear");
  if (!has_one_scale(a) || !b || !is_plain(*b) || !has_constant_bytes(b->input(0))) return {};
  const Shape weight = b->input(0).read().shape;
  const int64_t axis = b->integer("axis", 1);
  const bool has_scales_by_column = is_number_or_row(b->input(1), 1) || axis == 1 || axis == -1;
  if (weight.rank() != 2 || !has_scales_by_column || !is_number_or_row(b->input(1), weight[1]) ||
      !node.input(0).only_user() || !node.input(1).only_user())
    return {};
  Group group = group_of(qdq_matmul_op(), node);
  group.others = {*a, *b};
  group.inputs[kA] = a->input(0);
  group.inputs[kAScale] = a->input(1);
  group.inputs[kAZero] = a->input(2);
  group.inputs[kB] = b->input(0);
  group.inputs[kBScale] = b->input(1);
  group.inputs[kBZero] = b->input(2);
  const MaybeNode quantize = made_by(a->input(0), "QuantizeLinear");
  if (is_round_trip(quantize, a) && may_join(*quantize) && !is_between_codes(quantize->input(0).producer())) {
    group.others.push_back(*quantize);
    group.inputs[kA] = quantize->input(0);
  }
  add_rounded_tail(group, weight[1], may_join);
  return group;
}

}  // namespace

std::optional<Group> match_integer_product(const GraphNode& node, const MayJoin& may_join) {
  if (node.is("MatMulInteger")) return match_scaled_integers(node, may_join);
  return node.is("MatMul") ? match_qdq_product(node, may_join) : std::nullopt;
}

}  // namespace catlass::ep
