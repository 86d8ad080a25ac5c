// What every node that runs a linear kernel has in common.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

class LinearAdapter : public KernelAdapter<LinearKernel, WeightsAdapter> {
 public:
  std::vector<std::span<const std::byte>> own_memory() const override;
  const char* compute() const override;
  std::optional<Precision> precision() const override { return precision_; }

 protected:
  using KernelAdapter::KernelAdapter;

  using Packer = std::function<WeightPtr(const WeightView&, Lifetime)>;
  // Without a packer, the kernel packs the weight as one matrix.
  void add_weight(const Node& node, WeightInput::Indices indices, const WeightInput::View& view,
                  Packer pack = {});
  // Adds the matrix that `view` finds in a constant of floats, rounded to the node's precision.
  void add_float_weight(const Node& node, const KernelChoice& choice, size_t input,
                        const std::function<WeightView(const Tensor&)>& view);
  // Writes output 0.
  void multiply(const Call& call, const Tensor& x, const Tensor& bias, const Tensor& residual,
                const LinearTerm* term = nullptr) const;

  LinearArgs fixed_;  // what the attributes decide

 private:
  bool has_rotated_constant_ = false;
  std::optional<Precision> precision_;  // set if there is a weight of floats
};

}  // namespace catlass
