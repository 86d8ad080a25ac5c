#include "ep/patterns/tail.h"

#include <cmath>

#include "ep/read.h"
#include "nodes/stock/stock.h"

namespace catlass::ep {
namespace {

constexpr float kSqrtOfTwo = 1.41421356f;
constexpr float kSqrtOfTwoOverPi = 0.79788456f;
constexpr float kCubeFactor = 0.044715f;

struct Found {
  Activation activation;
  std::vector<MaybeNode> nodes;  // the last gives the result
};

bool is_contrib(const GraphNode& node, std::string_view op_type) {
  return node.domain() == kMicrosoft && node.op_type() == op_type;
}

// Whether a constant is this number, as exactly as its type and the usual digits allow.
bool is_about(const GraphValue& value, float number) {
  const std::optional<float> found = constant_number(value);
  const float tolerance = value.declared().dtype == DType::kFloat32 ? 1e-6f : 4e-3f;
  return found && std::abs(*found - number) <= tolerance * number;
}

// The other operand of a Mul or an Add that has this number as one operand.
std::optional<GraphValue> beside_number(const MaybeNode& node, float number) {
  if (node && is_about(node->input(1), number)) return node->input(0);
  if (node && is_about(node->input(0), number)) return node->input(1);
  return {};
}

// 0.5 * x * (1 + curve), with the factors in any order. Gives its nodes, or none.
std::vector<MaybeNode> match_gelu_factors(const GraphValue& x, const MaybeNode& curve) {
  const MaybeNode sum = used_only_by(curve, "Add");
  const MaybeNode first = used_only_by(sum, "Mul");
  if (!first || !beside_number(sum, 1)) return {};
  const GraphValue factor = other_input(*first, *sum);
  if (const MaybeNode half = made_by(factor, "Mul"); beside_number(half, 0.5f) == x)
    return {sum, half, first};
  const MaybeNode second = used_only_by(first, "Mul");
  if (!second) return {};
  const GraphValue last = other_input(*second, *first);
  if ((factor == x && is_about(last, 0.5f)) || (last == x && is_about(factor, 0.5f)))
    return {sum, first, second};
  return {};
}

// `user` is x / sqrt(2).
std::optional<Found> match_erf_gelu(const GraphValue& x, const GraphNode& user) {
  const bool divides = user.is("Div") ? is_about(user.input(1), kSqrtOfTwo)
                                      : user.is("Mul") && beside_number(user, 1 / kSqrtOfTwo);
  const MaybeNode curve = divides ? used_only_by(user, "Erf") : std::nullopt;
  const std::vector<MaybeNode> factors = match_gelu_factors(x, curve);
  if (factors.empty()) return {};
  return Found{Activation::kGeluErf, std::vector<MaybeNode>{user, curve} + factors};
}

// `user` is x + 0.044715 * x^3.
std::optional<Found> match_tanh_gelu(const GraphValue& x, const GraphNode& user) {
  if (!user.is("Add")) return {};
  const MaybeNode term = made_by(user.input(user.input(0) == x ? 1 : 0), "Mul");
  const MaybeNode cube = made_by(beside_number(term, kCubeFactor), "Pow");
  const MaybeNode scaled = used_only_by(user, "Mul");
  if (!cube || cube->input(0) != x || !is_about(cube->input(1), 3) ||
      !beside_number(scaled, kSqrtOfTwoOverPi))
    return {};
  const MaybeNode curve = used_only_by(scaled, "Tanh");
  const std::vector<MaybeNode> factors = match_gelu_factors(x, curve);
  if (factors.empty()) return {};
  return Found{Activation::kGelu, std::vector<MaybeNode>{cube, term, user, scaled, curve} + factors};
}

std::optional<Found> match_silu(const GraphValue& x, const GraphNode& user) {
  const MaybeNode product = user.is("Sigmoid") ? used_only_by(user, "Mul") : std::nullopt;
  if (!product || other_input(*product, user) != x) return {};
  return Found{Activation::kSilu, {user, product}};
}

std::optional<Found> match_one_node(const GraphValue&, const GraphNode& user) {
  const auto attribute = [&](const char* name, AttributeValue fallback) {
    return read_attribute(*user.api, AttributeDef{name, fallback}, user.attribute(name));
  };
  const auto found = [&](Activation activation) { return Found{activation, {user}}; };
  if (user.is("Relu")) return found(Activation::kRelu);
  if (user.is("Tanh")) return found(Activation::kTanh);
  if (user.is("Sigmoid")) return found(Activation::kSigmoid);
  if (user.is("Gelu")) {
    const std::string form = std::get<std::string>(attribute("approximate", "none"));
    if (form == "none" || form == "tanh")
      return found(form == "tanh" ? Activation::kGelu : Activation::kGeluErf);
  }
  if (is_contrib(user, "Gelu")) return found(Activation::kGeluErf);
  if (is_contrib(user, "FastGelu") && !user.input(1).handle) return found(Activation::kGelu);
  if (is_contrib(user, "QuickGelu") && std::get<float>(attribute("alpha", 1.702f)) == 1)
    return found(Activation::kSilu);
  return {};
}

// Whether the graph itself says that one of two operands is repeated to fit the other.
bool is_known_to_broadcast(const StaticInput& a, const StaticInput& b) {
  if (!a.has_shape || !b.has_shape) return false;
  const auto may_agree = [](int64_t left, int64_t right) {
    return (left == 1) == (right == 1) || left < 0 || right < 0;
  };
  return !std::ranges::equal(a.shape, b.shape, may_agree);
}

}  // namespace

bool is_constant_row(const GraphValue& value, int64_t columns) {
  const StaticInput declared = value.declared();
  return value.is_constant() && is_float(declared.dtype) && declared.shape == Shape{columns};
}

Tail::Tail(const GraphValue& start, int64_t columns, MayJoin may_join)
    : output(start),
      bias{start.api, nullptr},
      residual{start.api, nullptr},
      columns_(columns),
      may_join_(std::move(may_join)) {}

bool Tail::take(const std::vector<MaybeNode>& more, const GraphValue& result) {
  const auto is_new = [&](const GraphNode& user) {
    return std::ranges::any_of(more, [&](const MaybeNode& node) { return node->handle == user.handle; });
  };
  const auto is_hidden = [&](const GraphValue& value) {
    return value == result || (!value.is_graph_output() && std::ranges::all_of(value.users(), is_new));
  };
  const auto fits = [&](const MaybeNode& node) {
    return may_join_(*node) && std::ranges::all_of(node->outputs(), is_hidden);
  };
  if (std::ranges::any_of(more, std::logical_not{})) return false;
  if (!is_hidden(output) || !std::ranges::all_of(more, fits)) return false;
  for (const MaybeNode& node : more) nodes.push_back(*node);
  output = result;
  return true;
}

bool Tail::take_bias() {
  const MaybeNode user = output.only_user();
  if (!user || bias.handle) return false;
  const Activation included = is_contrib(*user, "BiasGelu")   ? Activation::kGeluErf
                              : is_contrib(*user, "FastGelu") ? Activation::kGelu
                                                              : Activation::kNone;
  const GraphValue row = user->input(user->input(0) == output ? 1 : 0);
  if (!user->is("Add") && included == Activation::kNone) return false;
  if (!is_constant_row(row, columns_) || !take({user}, user->output())) return false;
  bias = row;
  activation = included;
  return true;
}

bool Tail::take_activation() {
  if (activation != Activation::kNone) return false;
  for (const GraphNode& user : output.users()) {
    for (const auto match : {match_erf_gelu, match_tanh_gelu, match_silu, match_one_node}) {
      const std::optional<Found> found = match(output, user);
      if (!found || !take(found->nodes, found->nodes.back()->output())) continue;
      activation = found->activation;
      return true;
    }
  }
  return false;
}

bool Tail::take_residual() {
  const MaybeNode sum = output.only_user();
  if (!sum || !sum->is("Add") || sum->input(0) == sum->input(1)) return false;
  const GraphValue other = sum->input(sum->input(0) == output ? 1 : 0);
  if (other.is_constant() || is_known_to_broadcast(output.declared(), other.declared())) return false;
  if (!take({sum}, sum->output())) return false;
  residual = other;
  return true;
}

}  // namespace catlass::ep
