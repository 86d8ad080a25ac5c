// What every node with a layer of experts has in common.
#pragma once

#include "nodes/linear_adapter.h"

namespace catlass {

class ExpertsAdapter : public LinearAdapter {
 protected:
  static constexpr int64_t kMaxExperts = 1 << 16;

  ExpertsAdapter(const KernelChoice& choice, int64_t count);

  // Adds a weight in which the experts own equal shares of the rows, in turn. `part` says which of an
  // expert's rows to pack.
  void add_experts(const Node& node, WeightInput::Indices indices, const WeightInput::View& view,
                   std::function<WeightView(const WeightView&)> part = std::identity());

  // In both functions, `all.parts` come from add_experts, and `all.bias` has a row for each expert. A slot is
  // one token's choice of one expert, and gets a row of `all.y`.
  void multiply_all(const Call& call, const LinearArgs& all, const Tensor& experts,
                    int64_t slots_in_row) const;
  // Each slot has its own row of x. A token's results are weighed by `mix`, and summed into `all.y`.
  void multiply_and_mix(const Call& call, LinearArgs all, const Tensor& experts, const Tensor& mix,
                        const Tensor& residual) const;

  const int64_t count_;

 private:
  std::unique_ptr<RoutingKernel> merger_;
};

}  // namespace catlass
