// What every node that runs a linear kernel has in common.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

class LinearAdapter : public KernelAdapter<LinearKernel, WeightsAdapter> {
 public:
  std::vector<std::span<const std::byte>> own_memory() const override;
  const char* compute() const override;

 protected:
  using KernelAdapter::KernelAdapter;

  using Packer = std::function<WeightPtr(const WeightView&, Lifetime)>;
  // Without a packer, the kernel packs the weight as one matrix.
  void add_weight(const Node& node, WeightInput::Indices indices, const WeightInput::View& view,
                  Packer pack = {});
  // Writes output 0.
  void multiply(const Call& call, const Tensor& x, const Tensor& bias, const Tensor& residual,
                const LinearTerm* term = nullptr) const;

  LinearArgs fixed_;  // what the attributes decide

 private:
  bool has_rotated_constant_ = false;
};

}  // namespace catlass
