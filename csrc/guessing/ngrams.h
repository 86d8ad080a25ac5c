// What the model said after each context of one to three tokens, in the text that the guesser learnt from.
#pragma once

#include "guessing/tables.h"

namespace catlass::guessing {

constexpr int kLongestContext = 3;

struct Context {
  int count = 0;                    // of its occurrences in that text, up to 255
  std::span<const int32_t> tokens;  // the likeliest first
  const uint8_t* roots = nullptr;   // for each token, 255 times the square root of its mean probability

  float root_of(int32_t token) const {
    const auto found = std::ranges::find(tokens, token);
    return found == tokens.end() ? 0 : roots[found - tokens.begin()] / 255.f;
  }
};

class NGrams {
 public:
  NGrams(const Tables& tables, int64_t vocabulary);

  // An unknown context has no count and no tokens.
  Context find(std::span<const int32_t> context) const;

 private:
  std::vector<int64_t> keys_;  // from context_key, in rising order
  std::vector<uint8_t> counts_;
  std::vector<int32_t> starts_;  // of each context's entries in the next two, and then their end
  std::vector<int32_t> tokens_;
  std::vector<uint8_t> roots_;
};

}  // namespace catlass::guessing
