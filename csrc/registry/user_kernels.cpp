#include "registry/user_kernels.h"

#include <map>
#include <mutex>

namespace catlass {
namespace {

std::mutex mutex;
std::map<std::string, std::map<std::string, KernelBuilder>> by_op;

}  // namespace

void register_user_kernel(const std::string& op_type, const std::string& name, KernelBuilder builder) {
  const std::lock_guard lock(mutex);
  by_op[op_type][name] = builder;
}

std::optional<KernelBuilder> find_user_kernel(const std::string& op_type, const std::string& name) {
  const std::lock_guard lock(mutex);
  if (!by_op[op_type].contains(name)) return std::nullopt;
  return by_op[op_type][name];
}

std::vector<std::string> user_kernel_names(const std::string& op_type) {
  const std::lock_guard lock(mutex);
  std::vector<std::string> names;
  for (const auto& entry : by_op[op_type]) names.push_back(entry.first);
  return names;
}

}  // namespace catlass
