// Inputs and attributes that several of our ops have.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

// weight, scales and zero_points, each name followed by `suffix`.
std::vector<Port> weight_ports(const std::string& suffix, bool optional);

// Reads those three inputs under the node's attributes k and block_size.
WeightInput::View weight_view(const Node& node);

// The same, but it also checks what the attribute compute needs of a weight.
WeightInput::View linear_weight_view(const Node& node);

// What a weight whose inputs start at `first` gets, from the attribute compute and the session option.
Compute read_compute(const Node& node, size_t first, const Options& options);

Activation read_activation(const Node& node);

// Its adapter also runs a norm that a graph spells out, in any type of float.
OpDef rms_norm_op();

}  // namespace catlass
