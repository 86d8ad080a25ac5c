// Chooses each token's experts.
#pragma once

#include "ops/kernel.h"

namespace catlass {

struct RouterArgs {
  Tensor logits;  // [..., experts]
  Tensor bias;    // added to the scores for the choice alone
  int64_t top_k = 0;
  bool sigmoid = false;  // or else softmax
  int64_t groups = 1;
  int64_t top_groups = 1;
  int64_t group_top_k = 1;  // a group is rated by the sum of this many of its best
  bool normalize = false;
  float scale = 1;
  float* mix = nullptr;
  int64_t* chosen = nullptr;

  int64_t experts() const { return logits.shape[-1]; }

  void check() const {
    if (logits.shape.rank() == 0) fail("logits has no axis, but needs [..., experts]");
    require_shape("bias", bias, {experts()});
    if (groups < 1 || experts() % groups != 0 || top_groups < 1 || top_groups > groups) {
      fail("groups is ", groups, " and top_groups ", top_groups, ", but the first must divide the ",
           experts(), " experts, and the second be from 1 to the first");
    }
    const int64_t in_group = experts() / groups;
    if (group_top_k < 1 || group_top_k > in_group)
      fail("group_top_k is ", group_top_k, ", but must be from 1 to ", in_group);
    if (top_k < 1 || top_k > top_groups * in_group)
      fail("top_k is ", top_k, ", but must be from 1 to ", top_groups * in_group);
  }
};

using RouterKernel = Kernel<RouterArgs>;

}  // namespace catlass
