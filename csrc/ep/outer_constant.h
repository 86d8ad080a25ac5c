// onnxruntime cannot give a subgraph an outer graph's constant that lies in a data file, so we read it.
#pragma once

#include "ep/graph_node.h"

namespace catlass::ep {

// Nothing if the model's own file holds the constant. Throws std::runtime_error if the data file is unfit.
std::optional<StaticInput> read_outer_constant(const GraphValue& constant);

}  // namespace catlass::ep
