// The few stock nodes between ours in an exported decoder. The CPU provider runs them, except in a step plan.
#pragma once

#include "nodes/runnable.h"

namespace catlass {

inline bool is_glue(std::string_view op_type) {
  return op_type == "Add" || op_type == "Mul" || op_type == "Gather" || op_type == "ScatterND";
}

// Null unless the node has a form that exports use. A Gather must be on axis 0.
std::shared_ptr<Runnable> make_glue(std::string_view op_type, const Node& node);

}  // namespace catlass
