// The nodes that one kernel runs together.
#pragma once

#include "ep/graph_node.h"

namespace catlass::ep {

using Attributes = std::map<std::string, AttributeValue>;

// One node, or several.
struct Group {
  const OpDef* op;
  GraphNode main;
  std::vector<GraphNode> others;
  std::vector<GraphValue> inputs;  // in the order of the op's ports
  // If set, these count and the nodes' own do not. Those that it lacks have their defaults.
  std::optional<Attributes> attributes = {};
  // In the order of the op's ports. If there are none, the main node's count.
  std::vector<GraphValue> outputs = {};

  // As one node that has the main one's name. Declines attributes that the op does not know.
  Node read() const;
};

// The group around a MatMul, Gemm or MatMulInteger node, if it has such neighbours.
std::optional<Group> match_product(const GraphNode& node);

// The group that starts with a grouped MxMatmul. Its main node is the last.
std::optional<Group> match_chain(const GraphNode& node, const Options& options);

class SymbolicShapes;
// The attention, the rotary embedding or the norm around a node. `shapes` serves one graph.
std::optional<Group> match_spelled(const GraphNode& node, SymbolicShapes& shapes);

// What compiling must know of a group. There the graph ends at the group's border, so no pattern could be
// checked again.
struct Claim {
  const OpDef* op;
  std::vector<std::string> inputs;
  Attributes attributes;
  std::vector<std::string> outputs = {};
};
using Claims = std::map<std::string, Claim>;  // by the main node's first output

}  // namespace catlass::ep
