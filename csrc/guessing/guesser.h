// Guesses a tree of tokens from three sources: earlier copies in the text, n-grams and a head.
#pragma once

#include <optional>

#include "guessing/mixer.h"
#include "guessing/query.h"

namespace catlass::guessing {

class Guesser {
 public:
  // With no tables, it only copies. The sizes are the model's.
  Guesser(const Tables& tables, int64_t vocabulary, int64_t hidden_size, const Options& options);

  // The likeliest guesses, none before its parent. The history ends as it began.
  std::vector<Guess> guess(History& history, const Query& query) const;

  // `hidden_states` has a row for each token of the answer, if there is a head.
  void write_examples(std::span<const int32_t> prompt, std::span<const int32_t> answer,
                      std::span<const float> hidden_states, const Examples& examples) const;

  void check_tokens(std::span<const int32_t> tokens) const;

 private:
  class Search;

  // A token with the logarithm of its odds of coming next, against that no such token does.
  struct Odds {
    int32_t token;
    float log_odds;
  };
  std::vector<Odds> odds_after(const History& history, const Prediction& prediction) const;

  int64_t vocabulary_;
  std::optional<NGrams> ngrams_;
  std::optional<Head> head_;
  std::optional<Mixer> mixer_;
};

}  // namespace catlass::guessing
