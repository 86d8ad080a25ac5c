// Kernels that a program adds while it runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace catlass {

// A user's kernel stands in for a whole node, and sees its inputs as the model stores them.
struct UserCall {
  const std::string& attributes;  // JSON
  std::vector<Tensor> inputs;
  const std::vector<DType>& output_types;
  std::function<void*(size_t index, const Shape& shape)> output;
};

using UserKernel = std::function<void(const UserCall&)>;

// Replaces an earlier kernel of that name for sessions created from now on.
void register_user_kernel(const std::string& op_type, const std::string& name, UserKernel kernel);
// Empty if there is none.
UserKernel find_user_kernel(const std::string& op_type, const std::string& name);
std::vector<std::string> user_kernel_names(const std::string& op_type);

}  // namespace catlass
