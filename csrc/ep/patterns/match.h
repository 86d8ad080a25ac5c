// Collects the nodes of a pattern.
#pragma once

#include <set>

#include "ep/patterns/group.h"

namespace catlass::ep {

using MaybeNode = std::optional<GraphNode>;

// The value of a float constant that has one element.
std::optional<float> constant_number(const GraphValue& value);

// Each finder takes nothing, too, and then gives nothing. So a chain of them needs one check, at its end.
MaybeNode made_by(const std::optional<GraphValue>& value, std::string_view op_type);
MaybeNode used_only_by(const MaybeNode& node, std::string_view op_type);
std::optional<GraphValue> input_of(const MaybeNode& node, size_t index);
// The operand of a binary node that does not come from `previous`.
GraphValue other_input(const GraphNode& node, const GraphNode& previous);

class Match {
 public:
  explicit Match(const GraphNode& main);

  void add(std::initializer_list<MaybeNode> nodes);
  // Takes in the arithmetic on shapes that only the members needed. Gives nothing if a node outside reads one
  // of the members, other than the `last`.
  std::optional<Group> finish(const GraphNode& last, std::vector<GraphValue> inputs, Attributes attributes);

 private:
  bool is_read_only_inside(const GraphNode& node) const;

  Group group_;
  std::set<const OrtNode*> members_;
};

}  // namespace catlass::ep
