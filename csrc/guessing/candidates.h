// The tokens that may come next at one place, with what each source of guesses says about them.
#pragma once

#include <array>

#include "guessing/head.h"
#include "guessing/history.h"
#include "guessing/ngrams.h"
#include "guessing/query.h"

namespace catlass::guessing {

// A mixer's inputs, each of a size of about 1. A stored mixer depends on their order and their formulas.
enum Feature {
  // Of the candidate
  kHeadKnowsIt,
  kHeadLogProbability,
  kNGramRoot,  // one for each length of context
  kCopyLength = kNGramRoot + kLongestContext,
  kCopyCount,
  kCopyShare,
  kOccurrences,
  kRecency,
  kRepeatsLastToken,
  // Of the place
  kIsAfterGuess,
  kHeadKnowsLastToken,
  kBestLogProbability,
  kNGramCount,  // one for each length of context
  kBestCopyLength = kNGramCount + kLongestContext,
  kLastTokenOccurrences,
  kEndOfFeatures
};
static_assert(kEndOfFeatures == kFeatures);

struct Candidate {
  int32_t token;
  std::array<float, kFeatures> features;
};

// What the head predicts at the place. A guesser without a head leaves this empty.
struct Prediction {
  const Head* head = nullptr;
  std::span<const float> logits;
  bool is_after_guess = false;
};

// For the place after the history's last token.
std::vector<Candidate> candidates_after(const History& history, const NGrams& ngrams,
                                        const Prediction& prediction);

}  // namespace catlass::guessing
