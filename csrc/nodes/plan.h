// Decides which kernel a node gets.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

struct Plan {
  std::string kernel;
  std::string signature;
  std::unique_ptr<Adapter> adapter;
};

// A rule comes first, then the tuning file, then the op's default. Throws Declined or InvalidArgument.
Plan make_plan(const OpDef& op, const Node& node, const Options& options);

}  // namespace catlass
