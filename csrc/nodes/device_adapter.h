// Hands a node to the Ascend back end.
#pragma once

#include "nodes/plan.h"

namespace catlass {

// Replaces the plan's adapter, unless a rule names a CPU kernel or the back end leaves this op to the CPU.
// Returns the device's name, or nothing. The node's constants must still have their data.
std::string move_to_device(Plan& plan, const OpDef& op, const Node& node, const Options& options);

}  // namespace catlass
