// Finds the nodes that one kernel can run together.
#pragma once

#include "ep/graph_node.h"

namespace catlass::ep {

// One node, or a matmul with the neighbours that it takes in.
struct Group {
  const OpDef* op;
  GraphNode main;
  std::vector<GraphNode> others;
  std::vector<GraphValue> inputs;  // in the order of the op's ports

  // As one node that has the main one's name. Declines attributes that the op does not know.
  Node read() const;
};

// The group around a MatMul, Gemm or MatMulInteger node, if it has such neighbours.
std::optional<Group> match_pattern(const GraphNode& node);

}  // namespace catlass::ep
