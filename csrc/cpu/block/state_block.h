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
  void run_guesses(int64_t sequence);
  // Queues tokens of args_ or of its saved rows.
  void add_tokens(const LinearAttentionArgs& source, Range rows);
  void load_token(const LinearAttentionArgs& source, int64_t row);
  // Takes the state through the queued tokens, from from_ to `present`, which may be null.
  void flush(float* present);

  static constexpr int64_t kTokensInStep = 64;
  static constexpr int64_t kNoRow = -1;

  const LinearAttentionArgs& args_;
  const Tiles& tiles_;
  const int64_t width_;  // the values' size, in whole vectors
  Buffer<char> memory_;
  float *q_, *k_, *v_, *y_, *decays_, *rates_, *state_, *scratch_, *spare_states_;
  int64_t head_ = 0;
  const float* from_ = nullptr;
  float* to_ = nullptr;
  const float* next_state_ = nullptr;  // prefetched during a flush
  int64_t queued_ = 0;
  int64_t* y_rows_;  // for each queued token, or kNoRow
};

}  // namespace catlass::cpu
