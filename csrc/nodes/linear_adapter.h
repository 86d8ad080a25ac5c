// What every node that runs a linear kernel has in common.
#pragma once

#include <deque>

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

class LinearAdapter : public Adapter {
 public:
  bool prepack(size_t index) override;
  std::vector<std::span<const std::byte>> own_memory() const override;
  int64_t packed_bytes() const override;
  const char* compute() const override;

 protected:
  static constexpr size_t kMaxWeights = 3;

  explicit LinearAdapter(const KernelChoice& choice) : kernel_(choice.create<LinearKernel>()) {}

  void add_weight(const Node& node, WeightInput::Indices indices, WeightInput::View view,
                  const WeightPacker* packer = nullptr) {
    weights_.emplace_back(node, indices, std::move(view), packer ? *packer : *kernel_);
  }
  // Writes output 0.
  void multiply(const Call& call, const Tensor& x, const Tensor& bias, const Tensor& residual) const;

  LinearArgs fixed_;  // what the attributes decide
  std::unique_ptr<LinearKernel> kernel_;
  std::deque<WeightInput> weights_;
};

}  // namespace catlass
