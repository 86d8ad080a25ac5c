// A short convolution along the tokens, of each channel by itself. All is fp32.
#pragma once

#include "ops/activation.h"
#include "ops/kernel.h"
#include "ops/token_runs.h"

namespace catlass {

class GuessedRows;

constexpr int64_t kMaxTaps = 1 << 12;

// y[t] = act(bias + sum over j of weight[j] * u[t - (taps - 1) + j]), where the past gives the u before the
// first. u is x. If gated, a row of x holds three parts a, b and c; then u = a * c, and y is multiplied by b.
struct CausalConvArgs {
  TokenRuns tokens;
  int64_t channels = 0;
  int64_t taps = 0;
  const float* x = nullptr;
  int64_t x_stride = 0;           // between tokens
  const float* weight = nullptr;  // [taps, channels]
  const float* bias = nullptr;
  const float* past = nullptr;  // [sequences, taps - 1, channels]; null for zeros
  Activation activation = Activation::kNone;
  bool gated = false;
  // If set, x and y are [sequences, channels, tokens], without padding or gates. The weight and the states
  // also have their last two axes swapped.
  bool channels_first = false;
  float* y = nullptr;
  float* present = nullptr;              // it may be the past
  const GuessedRows* guesses = nullptr;  // a saved row is like one of x
};

using CausalConvKernel = Kernel<CausalConvArgs>;

}  // namespace catlass
