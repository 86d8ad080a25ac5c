// The mixer: a tiny network that weighs what the sources of guesses say about a candidate.
#pragma once

#include "guessing/candidates.h"

namespace catlass::guessing {

class Mixer {
 public:
  static constexpr int kWidth = 32;

  explicit Mixer(const Tables& tables)
      : hidden_(tables.floats("mixer.hidden", {kFeatures, kWidth})),
        hidden_bias_(tables.floats("mixer.hidden_bias", {kWidth})),
        output_(tables.floats("mixer.output", {kWidth})),
        direct_(tables.floats("mixer.direct", {kFeatures})),
        bias_(tables.floats("mixer.bias", {1})[0]) {}

  // The logarithm of the odds that this candidate comes next, against that no candidate does.
  float log_odds(const Candidate& candidate) const {
    std::array<float, kWidth> units;
    std::ranges::copy(hidden_bias_, units.begin());
    float sum = bias_;
    for (int feature = 0; feature < kFeatures; ++feature) {
      const float value = candidate.features[feature];
      sum += value * direct_[feature];
      for (int unit = 0; unit < kWidth; ++unit) units[unit] += value * hidden_[feature * kWidth + unit];
    }
    for (int unit = 0; unit < kWidth; ++unit) sum += std::max(units[unit], 0.f) * output_[unit];
    return sum;
  }

 private:
  std::vector<float> hidden_, hidden_bias_, output_, direct_;
  float bias_;
};

}  // namespace catlass::guessing
