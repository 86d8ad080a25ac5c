// Runs one stock node with the CPU provider's own kernel, which onnxruntime offers only through a session.
#pragma once

#include "ep/graph_node.h"

namespace catlass::ep {

// The node as a serialized model. Nodes that differ only in names, shapes and constants give equal bytes.
std::string one_node_model(const GraphNode& node);

// The adapter opens the model at its first run, so it costs nothing in a session without step plans.
std::shared_ptr<Adapter> make_one_node_session(const GraphNode& node);

}  // namespace catlass::ep
