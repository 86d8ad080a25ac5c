// Which nodes get the precision that the option `weights` and its rules ask for.
#pragma once

#include "ep/graph_node.h"
#include "registry/record.h"

namespace catlass::ep {

bool asks_for_rounding(const Options& options);

// Whether the node multiplies by a constant float weight.
bool has_float_weight(const GraphNode& node);

// Records the precision that is asked for the node, and any reason why its weight must stay as it is.
void note_precision(const GraphNode& node, const Options& options, NodeRecord& record);

// What a user who cannot see the records should be told about them, or nothing.
std::string precision_warning(const Options& options, const SessionRecord& session);

}  // namespace catlass::ep
