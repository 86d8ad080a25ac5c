// Linear attention for one head of one sequence, a few tokens at a time.
#pragma once

#include "core/buffer.h"
#include "cpu/tile/tiles.h"
#include "ops/linear_attention.h"

namespace catlass::cpu {

// One lane's working memory.
class StateBlock {
 public:
  StateBlock(const LinearAttentionArgs& args, const Tiles& tiles);

  void run(int64_t sequence, int64_t head);

 private:
  void load_state(const float* past);
  void store_state(float* present) const;
  void load_tokens(Range rows, int64_t head);
  void store_tokens(Range rows, int64_t head) const;

  const LinearAttentionArgs& args_;
  const Tiles& tiles_;
  const int64_t width_;  // the values' size, in whole vectors
  Buffer<char> memory_;
  float *q_, *k_, *v_, *y_, *decays_, *rates_, *state_, *scratch_;
};

}  // namespace catlass::cpu
