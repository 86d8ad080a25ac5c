// Hands a whole node to a kernel from a user's library.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

// Empty if the kernel takes the node.
std::string why_declined(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                         const Options& options);

std::unique_ptr<Adapter> make_native_adapter(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                                             const Options& options);

}  // namespace catlass
