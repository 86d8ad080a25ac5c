// One request's settings, and what its penalties remember.
#pragma once

#include <map>
#include <unordered_map>

#include "sampling/row.h"

namespace catlass::sampling {

struct Settings {
  uint64_t key;        // of the noise
  double temperature;  // 0 is greedy
  Filters filters;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  std::map<int64_t, float> biases;
};

struct Choice {
  float largest;  // of the logits, after penalties and mask; unless it is finite, there are no tokens
  std::vector<Scored> tokens;
};

// One thread at a time may use a sampler.
class Sampler {
 public:
  Sampler(const Settings& settings, std::span<const int64_t> prompt, const Passes& passes);

  // The `count` best tokens at a position of the answer, as Row gives them. `allowed` has a bit for each
  // token, or is empty to allow all.
  Choice choose(std::span<const float> logits, std::span<const uint8_t> allowed, int64_t position,
                int64_t count) const;
  // Records a token of the answer for the penalties.
  void add(int64_t token);

 private:
  // How one token's logit changes.
  struct Adjustment {
    int64_t token;
    float divisor = 1;  // of a positive logit; a negative one is multiplied
    float penalty = 0;
    float bias = 0;
    int32_t occurrences = 0;  // in the answer
  };

  Adjustment& adjustment_of(int64_t token);
  void adjust(std::span<float> logits) const;

  Settings settings_;
  const Passes& passes_;
  std::vector<Adjustment> adjustments_;
  std::unordered_map<int64_t, size_t> indices_;  // into adjustments_, by token
};

}  // namespace catlass::sampling
