// Finds where top_k and top_p cut a list of logits, without sorting it.
#pragma once

#include "core/buffer.h"
#include "sampling/passes.h"

namespace catlass::sampling {

// Going down from the largest logit, the one with which a count or a weight reaches its target.
struct Quantile {
  float value;
  int64_t ties;    // how many logits equal it
  double missing;  // what the larger logits alone lack of the target
};

// The caller writes `count` finite logits to `values`, at least one. A search overwrites them.
class Selection {
 public:
  Selection(int64_t capacity, const Passes& passes)
      : passes_(passes), values_(capacity + kBlock), spare_(capacity + kBlock) {}

  float* values() const { return values_.data(); }
  // Gives the least logit if there are fewer than `number`.
  Quantile nth_largest(int64_t number) const;
  // The least logit of the likeliest ones that have this share of all the weight.
  Quantile nucleus(double share, Scaling scaling) const;

  int64_t count = 0;

 private:
  const Passes& passes_;
  Buffer<float> values_;
  Buffer<float> spare_;
};

}  // namespace catlass::sampling
