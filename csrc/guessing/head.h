// The head: a small recurrent network that predicts the token after a given one.
//
//   x               the token's embedding, after the model's hidden state from which the token was picked;
//                   for a guessed token, after the head's own state for the token's parent
//   [direct, wide]  = x * first^T + input_bias, or with `later` for a guessed token
//   state           = direct + relu(wide) * down^T
//   logits          = state * output^T + output_bias
//
// The head knows only the model's commonest tokens, and all others share one embedding.
#pragma once

#include "guessing/tables.h"
#include "ops/embedding.h"
#include "ops/linear.h"
#include "registry/options.h"

namespace catlass::guessing {

class Head {
 public:
  Head(const Tables& tables, int64_t vocabulary, int64_t hidden_size, const Options& options);

  int64_t hidden_size() const { return std::ssize(hidden_mean_); }
  int64_t state_size() const { return down_->n; }
  // The token of each logit, and the reverse. An unknown token's index is tokens().size().
  std::span<const int32_t> tokens() const { return tokens_; }
  int32_t index_of(int32_t token) const { return indices_[token]; }

  // These take and give a row for each token.
  std::vector<float> first_states(std::span<const float> hidden_states,
                                  std::span<const int32_t> tokens) const;
  std::vector<float> later_states(std::span<const float> states, std::span<const int32_t> tokens) const;
  std::vector<float> logits(std::span<const float> states) const;

 private:
  std::vector<float> advance(const WeightPtr& weight, std::span<const float> before,
                             std::span<const int32_t> tokens) const;
  std::vector<float> multiply(std::span<const float> x, const WeightPtr& weight, const Tensor& bias,
                              const Tensor& residual) const;

  int threads_;
  std::unique_ptr<LinearKernel> linear_;
  std::unique_ptr<EmbeddingKernel> embedding_;
  std::vector<int32_t> tokens_, indices_;
  // The hidden state is centred and scaled first, since the kernels give a row of activations one scale.
  std::vector<float> hidden_mean_, hidden_scales_;
  std::vector<float> input_bias_, output_bias_;
  WeightPtr embeddings_, first_, later_, down_, output_;
};

}  // namespace catlass::guessing
