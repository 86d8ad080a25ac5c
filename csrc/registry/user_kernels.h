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

struct DeviceKernel {
  UserKernel run;  // empty if the node stays on the CPU
  std::string device, compute;
  uint64_t taken = 0;  // a bit for each constant input that now lies on the device
};

// Builds a node's kernel from its op, with the domain, and a call in which only the constants have data.
using KernelBuilder = std::function<DeviceKernel(const std::string& op, const UserCall& constants)>;

// torch_npu is Python, so the Python package brings this back end.
void register_ascend_builder(KernelBuilder builder);
// Fails if none is registered.
KernelBuilder ascend_builder();

}  // namespace catlass
