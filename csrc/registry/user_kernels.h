// Kernels written in Python. They run through the same structs as those of a kernel library.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "include/catlass_kernel.h"

namespace catlass {

struct BuiltKernel {
  void* state = nullptr;  // null if the builder leaves the node to the CPU's kernels
  char device[16] = {};
  char compute[32] = {};  // how the kernel rounds, for the node's record
  uint64_t dropped = 0;   // a bit for each constant input that the kernel has copied
};

// Makes a kernel for each node. Errors are returned as in catlass_kernel.h. `state` is never released.
struct KernelBuilder {
  void* state;
  const char* (*build)(void* state, const char* op_type, const char* attributes_json, const CatlassNode* node,
                       BuiltKernel* kernel);
  const char* (*run)(const void* kernel_state, const CatlassRun* run);
  void (*release)(void* kernel_state);
};

// Replaces an earlier kernel of that name for sessions created from now on.
void register_user_kernel(const std::string& op_type, const std::string& name, KernelBuilder builder);
std::optional<KernelBuilder> find_user_kernel(const std::string& op_type, const std::string& name);
std::vector<std::string> user_kernel_names(const std::string& op_type);

}  // namespace catlass
