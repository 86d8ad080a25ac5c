// The noise behind every sampled token.
//
// The token with the largest logit / temperature + Gumbel noise is an exact draw from the softmax. The noise
// depends only on a request's key, the position in its answer and the token. A guesser can therefore add the
// same noise to its own logits, and will mostly arrive at the token that the model draws.
#pragma once

#include <cmath>
#include <cstdint>

namespace catlass::sampling {

// The noise of all tokens at one position.
class Noise {
 public:
  static constexpr int kBits = 31;
  // No token's noise is larger: the least uniform number is 2^-32, and 32 * ln 2 is 22.18.
  static constexpr float kLargest = 22.2f;

  // Takes the output of SplitMix64 at that position.
  Noise(uint64_t key, int64_t position) {
    uint64_t state = key + (static_cast<uint64_t>(position) + 1) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
    low_ = static_cast<uint32_t>(state);
    high_ = static_cast<uint32_t>(state >> 32);
  }

  // A uniform number of kBits bits for a token, or for each of a vector of tokens. Small means much noise.
  template <class Words>
  [[gnu::always_inline]] Words bits(Words tokens) const {
    Words hash = (tokens ^ low_) * 0x9e3779b1u;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu + high_;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return (hash ^ hash >> 16) >> (32 - kBits);
  }

  float gumbel(int32_t token) const {
    const double uniform = (bits(static_cast<uint32_t>(token)) + 0.5) / (1u << kBits);
    return static_cast<float>(-std::log(-std::log(1 - uniform)));
  }

 private:
  uint32_t low_;
  uint32_t high_;
};

}  // namespace catlass::sampling
