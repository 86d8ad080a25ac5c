// Float matmuls with the nodes around them, as nodes/stock/layer.h describes the group.
#pragma once

#include "ep/patterns/shapes.h"
#include "ep/patterns/tail.h"

namespace catlass::ep {

// The largest such group with this node among its first matmuls. Nothing if the node would be alone.
std::optional<Group> match_layer(const GraphNode& node, const MayJoin& may_join, SymbolicShapes& shapes);

}  // namespace catlass::ep
