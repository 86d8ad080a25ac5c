#include "registry/user_kernels.h"

#include <map>
#include <mutex>

namespace catlass {
namespace {

std::mutex mutex;
std::map<std::string, std::map<std::string, UserKernel>> by_op;
// Never destroyed, since it holds an object of an interpreter that ends first.
KernelBuilder& ascend = *new KernelBuilder;

}  // namespace

void register_user_kernel(const std::string& op_type, const std::string& name, UserKernel kernel) {
  const std::lock_guard lock(mutex);
  by_op[op_type][name] = std::move(kernel);
}

UserKernel find_user_kernel(const std::string& op_type, const std::string& name) {
  const std::lock_guard lock(mutex);
  return by_op[op_type].contains(name) ? by_op[op_type][name] : nullptr;
}

std::vector<std::string> user_kernel_names(const std::string& op_type) {
  const std::lock_guard lock(mutex);
  std::vector<std::string> names;
  for (const auto& entry : by_op[op_type]) names.push_back(entry.first);
  return names;
}

void register_ascend_builder(KernelBuilder builder) {
  const std::lock_guard lock(mutex);
  // The former one goes with the argument, after the lock: releasing it waits for the interpreter.
  ascend.swap(builder);
}

KernelBuilder ascend_builder() {
  const std::lock_guard lock(mutex);
  if (!ascend)
    fail("backend=ascend runs through torch_npu, so open the model with catlass_ep.create_session");
  return ascend;
}

}  // namespace catlass
