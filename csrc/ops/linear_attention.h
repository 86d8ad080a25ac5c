// Attention whose past is one matrix for each head. All is fp32.
#pragma once

#include <cmath>

#include "ops/kernel.h"
#include "ops/token_runs.h"

namespace catlass {

class GuessedRows;

// A value for each token and head, or for each token and element of its heads.
struct ByToken {
  const float* data = nullptr;
  int64_t stride = 0;

  const float* at(int64_t row) const { return data + row * stride; }
};

template <class Real>
Real softplus(Real x) {
  return std::max<Real>(x, 0) + std::log1p(std::exp(-std::abs(x)));
}

// For each token, with a head's state S of [key_size, value_size]:
//   S = decay * S;  S += outer(k, rate * (v - k @ S)), or without `corrects`, outer(k, rate * v)
//   y = scale * q @ S + skip * v
struct LinearAttentionArgs {
  static constexpr double kNormEpsilon = 1e-6;

  TokenRuns tokens;
  int64_t heads = 0;
  int64_t q_heads = 0;  // these two divide `heads`
  int64_t k_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  ByToken q, k, v;
  // The decay's logarithm. With `decay_factors` that is factor * step, with step = softplus(this + bias).
  ByToken decays;
  const float* decay_factors = nullptr;
  const float* decay_bias = nullptr;
  ByToken rates;                // if null, 1; or with `rate_is_step`, the step
  bool has_one_rate = false;    // for all heads
  bool squashes_rates = false;  // by a sigmoid
  bool rate_is_step = false;
  bool corrects = false;
  bool normalizes = false;  // q and k are first divided by sqrt(their sum of squares + kNormEpsilon)
  float scale = 1;
  const float* skip = nullptr;
  const float* past = nullptr;  // [sequences, heads, key_size, value_size]; null for zeros
  bool state_is_transposed = false;
  float* y = nullptr;
  float* present = nullptr;  // it may be the past
  const GuessedRows* guesses = nullptr;
  // With guesses: the same arguments for the rows that an earlier run saved, which get no y.
  const LinearAttentionArgs* saved = nullptr;

  template <class Real>
  struct Gates {
    Real log_decay, rate;
  };

  template <class Real>
  Gates<Real> gates(int64_t row, int64_t head) const {
    Real log_decay = decays.data ? decays.at(row)[head] : 0;
    Real rate = rates.data ? rates.at(row)[has_one_rate ? 0 : head] : 1;
    if (squashes_rates) rate = 1 / (1 + std::exp(-rate));
    if (decay_factors) {
      const Real step = softplus(log_decay + decay_bias[head]);
      log_decay = decay_factors[head] * step;
      if (rate_is_step) rate = step;
    }
    return {log_decay, rate};
  }

  const float* query(int64_t row, int64_t head) const {
    return q.at(row) + head / (heads / q_heads) * key_size;
  }
  const float* key(int64_t row, int64_t head) const {
    return k.at(row) + head / (heads / k_heads) * key_size;
  }
  const float* value(int64_t row, int64_t head) const { return v.at(row) + head * value_size; }

  void check_heads() const {
    constexpr int64_t kMost = 1 << 16;
    if (std::min({heads, q_heads, k_heads}) < 1 || heads > kMost || heads % q_heads != 0 ||
        heads % k_heads != 0) {
      fail("there are ", q_heads, " query heads, ", k_heads, " key heads and ", heads,
           " value heads, but the last must be a positive multiple of the others, at most ", kMost);
    }
    if (std::min(key_size, value_size) < 1 || std::max(key_size, value_size) > kMost)
      fail("keys have ", key_size, " elements and values ", value_size, ", but each needs 1 to ", kMost);
  }

  Cost cost() const {
    const int64_t state = heads * key_size * value_size;
    return {(corrects ? 6 : 4) * tokens.rows * state, 4 * tokens.sequences() * state};
  }
};

using LinearAttentionKernel = Kernel<LinearAttentionArgs>;

}  // namespace catlass
