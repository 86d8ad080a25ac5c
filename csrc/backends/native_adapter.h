// Hands a whole node to a kernel outside this library, through the structs of catlass_kernel.h.
#pragma once

#include "backends/backend.h"

namespace catlass {

// Empty if the kernel takes the node.
std::string why_declined(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                         const Options& options);

std::unique_ptr<Adapter> make_native_adapter(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                                             const Options& options);

// Gives the plan the builder's kernel, unless it makes none. `with_data` shows the builder the constants.
bool use_python_kernel(Plan& plan, const KernelBuilder& builder, const OpDef& op, const Node& node,
                       bool with_data);

}  // namespace catlass
