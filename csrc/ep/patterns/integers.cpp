#include "ep/patterns/integers.h"

#include <cmath>

#include "nodes/stock/integer_matmul.h"

namespace catlass::ep {
namespace {

Group group_of(const OpDef& op, const GraphNode& main) {
  return {&op, main, {}, std::vector(GroupPort::kCount, GraphValue{main.api, nullptr}), Attributes{}};
}

bool is_number_or_row(const GraphValue& value, int64_t columns) {
  const StaticInput input = value.read();
  return input.dtype == DType::kFloat32 && input.has_shape &&
         (input.shape.rank() == 0 || input.shape == Shape{1} || input.shape == Shape{columns});
}

void add_tail(Group& group, const Tail& tail) {
  group.others.insert(group.others.end(), tail.nodes.begin(), tail.nodes.end());
  group.inputs[GroupPort::kBias] = tail.bias;
  group.inputs[GroupPort::kResidual] = tail.residual;
  group.attributes = {{"activation", std::string(kActivationNames[static_cast<int>(tail.activation)])}};
  group.outputs = {tail.output};
}

Tail whole_tail(const GraphValue& start, int64_t columns, const MayJoin& may_join) {
  Tail tail(start, columns, may_join);
  tail.take_bias();
  tail.take_activation();
  tail.take_residual();
  return tail;
}

// MatMulInteger, Cast, and a Mul by the scale, which is often the product of A's and B's.
std::optional<Group> match_scaled_integers(const GraphNode& node) {
  if (!node.is("MatMulInteger")) return {};
  const Shape weight = node.input(1).read().shape;
  const MaybeNode cast = used_only_by(node, "Cast");
  const MaybeNode scaled = used_only_by(cast, "Mul");
  if (weight.rank() != 2 || !scaled) return {};
  const GraphValue scale = other_input(*scaled, *cast);
  if (!is_number_or_row(scale, weight[1])) return {};
  Group group = group_of(scaled_integer_matmul_op(), node);
  group.others = {*cast, *scaled};
  group.inputs[GroupPort::kA] = node.input(0);
  group.inputs[GroupPort::kB] = node.input(1);
  group.inputs[GroupPort::kAZero] = node.input(2);
  group.inputs[GroupPort::kBZero] = node.input(3);
  group.inputs[GroupPort::kBScale] = scale;
  group.outputs = {scaled->output()};
  const MaybeNode product = made_by(scale, "Mul");
  if (product && scale.only_user() && is_number_or_row(product->input(0), 1) &&
      is_number_or_row(product->input(1), weight[1])) {
    group.others.push_back(*product);
    group.inputs[GroupPort::kAScale] = product->input(0);
    group.inputs[GroupPort::kBScale] = product->input(1);
  }
  return group;
}

int64_t columns_of(const Group& group) { return group.inputs[GroupPort::kB].read().shape[1]; }

// The groups of all products that read a DynamicQuantizeLinear. None unless they are its only readers, and
// have no other computed input, through which one of them could depend on another.
std::vector<Group> products_of(const GraphNode& quantize, const MayJoin& may_join) {
  std::vector<Group> products;
  for (const GraphNode& user : quantize.output().users()) {
    const std::optional<Group> product = match_scaled_integers(user);
    if (!product || !may_join(user) || !std::ranges::all_of(product->others, may_join)) return {};
    const std::vector<GraphValue>& inputs = product->inputs;
    const std::vector read = {inputs[GroupPort::kA], inputs[GroupPort::kAScale], inputs[GroupPort::kAZero]};
    for (const size_t port : {GroupPort::kB, GroupPort::kBScale, GroupPort::kBZero}) {
      if (inputs[port].handle && !inputs[port].is_constant()) return {};
    }
    if (read != quantize.outputs()) return {};
    products.push_back(*product);
  }
  for (const GraphValue& output : quantize.outputs()) {
    if (output.is_graph_output() || output.users().size() != products.size()) return {};
  }
  return products;
}

// Several products of one A as one group, such as attention's three projections, each with its bias.
std::optional<Group> side_by_side(std::vector<Group> products, const MayJoin& may_join) {
  for (Group& product : products) {
    Tail tail(product.outputs[0], columns_of(product), may_join);
    tail.take_bias();
    if (tail.activation != Activation::kNone) return {};
    add_tail(product, tail);
  }
  Group group = products[0];
  for (Group& product : std::span(products).subspan(1)) {
    for (const size_t port : {GroupPort::kA, GroupPort::kAScale, GroupPort::kAZero})
      product.inputs[port].handle = nullptr;
    group.others = group.others + std::vector{product.main} + product.others;
    group.inputs = group.inputs + product.inputs;
    group.outputs.push_back(product.outputs[0]);
  }
  return group;
}

// What quantize_dynamic writes. The group takes in the DynamicQuantizeLinear if it can hold all its readers.
std::optional<Group> match_dynamic_product(const GraphNode& node, const MayJoin& may_join) {
  std::optional<Group> alone = match_scaled_integers(node);
  if (!alone) return {};
  add_tail(*alone, whole_tail(alone->outputs[0], columns_of(*alone), may_join));
  const MaybeNode quantize = made_by(node.input(0), "DynamicQuantizeLinear");
  if (!quantize || !may_join(*quantize) || quantize->output().users().size() > kMostGroupedWeights)
    return alone;
  std::vector<Group> products = products_of(*quantize, may_join);
  std::ranges::stable_partition(products,
                                [&](const Group& product) { return product.main.handle == node.handle; });
  if (products.empty()) return alone;
  std::optional<Group> group = products.size() == 1 ? alone : side_by_side(products, may_join);
  if (!group) return alone;
  group->others.push_back(*quantize);
  group->inputs[GroupPort::kA] = quantize->input(0);
  group->inputs[GroupPort::kAScale].handle = nullptr;
  group->inputs[GroupPort::kAZero].handle = nullptr;
  return group;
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
  if (!has_one_scale(quantize)) return add_tail(group, whole_tail(group.main.output(), columns, may_join));
  group.others.push_back(*quantize);
  group.inputs[GroupPort::kYScale] = quantize->input(1);
  group.inputs[GroupPort::kYZero] = quantize->input(2);
  group.outputs = {quantize->output()};
  const MaybeNode dequantize = used_only_by(quantize, "DequantizeLinear");
  if (!is_round_trip(quantize, dequantize) || is_between_codes(dequantize->output().only_user())) return;
  group.others.push_back(*dequantize);
  add_tail(group, whole_tail(dequantize->output(), columns, may_join));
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
  group.inputs[GroupPort::kA] = a->input(0);
  group.inputs[GroupPort::kAScale] = a->input(1);
  group.inputs[GroupPort::kAZero] = a->input(2);
  group.inputs[GroupPort::kB] = b->input(0);
  group.inputs[GroupPort::kBScale] = b->input(1);
  group.inputs[GroupPort::kBZero] = b->input(2);
  const MaybeNode quantize = made_by(a->input(0), "QuantizeLinear");
  if (is_round_trip(quantize, a) && may_join(*quantize) && !is_between_codes(quantize->input(0).producer())) {
    group.others.push_back(*quantize);
    group.inputs[GroupPort::kA] = quantize->input(0);
  }
  add_rounded_tail(group, weight[1], may_join);
  return group;
}

}  // namespace

std::optional<Group> match_integer_product(const GraphNode& node, const MayJoin& may_join) {
  if (node.is("MatMulInteger")) return match_dynamic_product(node, may_join);
  return node.is("MatMul") ? match_qdq_product(node, may_join) : std::nullopt;
}

}  // namespace catlass::ep
