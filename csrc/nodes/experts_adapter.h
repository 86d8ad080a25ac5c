// What every node with a layer of experts has in common.
#pragma once

#include "nodes/linear_adapter.h"

namespace catlass {

class ExpertsAdapter : public LinearAdapter, protected WeightPacker {
 protected:
  static constexpr int64_t kMaxExperts = 1 << 16;

  ExpertsAdapter(const KernelChoice& choice, int64_t count);

  // Each expert owns as many rows of a weight, in turn. In both functions, `all.parts` come from this packer,
  // and `all.bias` has a row for each expert. A slot is one choice of one token, and gets a row of `all.y`.
  void multiply_all(const Call& call, const LinearArgs& all, const Tensor& experts,
                    int64_t slots_in_row) const;
  // Each slot has its own row of x. A token's results are weighed by `mix`, and summed into `all.y`.
  void multiply_and_mix(const Call& call, LinearArgs all, const Tensor& experts, const Tensor& mix,
                        const Tensor& residual) const;

  // Packs what `part` takes of each expert's rows.
  WeightPtr pack_each(const WeightView& weight, Lifetime lifetime,
                      const std::function<WeightView(const WeightView&)>& part) const;

  const int64_t count_;

 private:
  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override;

  std::unique_ptr<RoutingKernel> merger_;
};

}  // namespace catlass
