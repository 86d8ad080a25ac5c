#include "ep/patterns/match.h"

#include "core/scalar.h"

namespace catlass::ep {

std::optional<float> constant_number(const GraphValue& value) {
  const StaticInput declared = value.declared();
  if (!value.is_constant() || !is_float(declared.dtype) || declared.shape.rank() > 1 ||
      declared.shape.count() != 1)
    return {};
  return read_float(value.read().data, declared.dtype, 0);
}

MaybeNode made_by(const std::optional<GraphValue>& value, std::string_view op_type) {
  const MaybeNode node = value ? value->producer() : std::nullopt;
  return node && node->is(op_type) ? node : std::nullopt;
}

MaybeNode used_only_by(const MaybeNode& node, std::string_view op_type) {
  const MaybeNode user = node ? node->output().only_user() : std::nullopt;
  return user && user->is(op_type) ? user : std::nullopt;
}

std::optional<GraphValue> input_of(const MaybeNode& node, size_t index) {
  return node ? std::optional(node->input(index)) : std::nullopt;
}

GraphValue other_input(const GraphNode& node, const GraphNode& previous) {
  return node.input(node.input(0) == previous.output() ? 1 : 0);
}

Match::Match(const GraphNode& main)
    : group_{find_op("", main.op_type()), main, {}, {}}, members_{main.handle} {}

void Match::add(std::initializer_list<MaybeNode> nodes) {
  for (const MaybeNode& node : nodes) {
    if (node && members_.insert(node->handle).second) group_.others.push_back(*node);
  }
}

bool Match::is_read_only_inside(const GraphNode& node) const {
  const auto is_member = [&](const GraphNode& user) { return members_.contains(user.handle); };
  return std::ranges::all_of(node.outputs(), [&](const GraphValue& output) {
    return !output.is_graph_output() && std::ranges::count(group_.inputs, output) == 0 &&
           std::ranges::all_of(output.users(), is_member);
  });
}

std::optional<Group> Match::finish(const GraphNode& last, std::vector<GraphValue> inputs,
                                   Attributes attributes) {
  group_.inputs = std::move(inputs);
  group_.attributes = std::move(attributes);
  // A node may have to wait for the last of its readers, whose turn then brings it up again.
  for (size_t index = 0; index < group_.others.size(); ++index) {
    for (const GraphValue& input : group_.others[index].inputs()) {
      const MaybeNode source = input.producer();
      const DType type = input.declared().dtype;
      const bool is_arithmetic = source && !source->is("If") && !source->is("Loop") &&
                                 source->domain().empty() && (type == DType::kInt64 || type == DType::kBool);
      if (is_arithmetic && is_read_only_inside(*source)) add({source});
    }
  }
  const auto is_hidden = [&](const GraphNode& node) {
    return node.handle == last.handle || is_read_only_inside(node);
  };
  return is_hidden(group_.main) && std::ranges::all_of(group_.others, is_hidden) ? std::optional(group_)
                                                                                 : std::nullopt;
}

}  // namespace catlass::ep
