// Inputs and attributes that several of our ops have.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

// weight, scales and zero_points, each name followed by `suffix`.
std::vector<Port> weight_ports(const std::string& suffix, bool optional);

// Reads those three inputs under the node's attributes k and block_size.
WeightInput::View weight_view(const Node& node);

Activation read_activation(const Node& node);

}  // namespace catlass
