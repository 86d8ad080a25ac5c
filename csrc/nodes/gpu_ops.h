// The ops that run on a GPU, with the same adapters as on the CPU.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

struct GpuOp {
  const OpDef* op;
  // Those that the adapter reads: indices and lengths, which it checks, and weights, which it packs.
  std::vector<size_t> host_inputs;
  std::vector<KernelName> kernels;  // the first is the default
  const char* compute;              // null: what the adapter says
  // Declines the forms that only the CPU runs.
  void (*check)(const Node&) = nullptr;
  // It only moves data, so it is worth taking only if its input is on the GPU already.
  bool follows = false;

  bool has_kernel(std::string_view name) const;
};

const std::vector<GpuOp>& gpu_ops();
const GpuOp* find_gpu_op(std::string_view domain, std::string_view type);

}  // namespace catlass
