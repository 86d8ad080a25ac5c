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

  // With `chunked`, several tokens update the state at once, through matrix products.
  void run(int64_t sequence, int64_t head, bool chunked);

 private:
  void load_state(const float* past);
  void store_state(float* present) const;
  void load_tokens(Range rows, int64_t head);
  void store_tokens(Range rows, int64_t head) const;
  void update_by_chunk(int64_t tokens);
  // c (+)= a @ b, where b has `columns` in whole vectors.
  void multiply(const float* a, int64_t lda, int64_t rows, const float* b, int64_t depth, int64_t columns,
                float* c, bool accumulate) const;

  const LinearAttentionArgs& args_;
  const Tiles& tiles_;
  const int64_t width_;  // the values' size, in whole vectors
  Buffer<float> memory_;
  float *q_, *k_, *v_, *y_, *log_decays_, *decays_, *rates_, *state_, *scratch_, *scores_, *overlaps_;
};

}  // namespace catlass::cpu
