#include "guessing/candidates.h"

#include "sampling/row.h"

namespace catlass::guessing {
namespace {

// How many candidates each source may name.
constexpr size_t kFromCopies = 4;
constexpr int kFromHead = 8;
constexpr size_t kFromContext = 4;
constexpr float kLeastLogProbability = -12;

float log_of_count(int count) { return std::log(static_cast<float>(1 + count)); }

class Candidates {
 public:
  void add(int32_t token) {
    const bool is_new = std::ranges::find(list_, token, &Candidate::token) == list_.end();
    if (is_new && list_.size() < kMostCandidates) list_.push_back({token, {}});
  }

  // Sets a feature of each candidate to value(token).
  template <class Value>
  void describe(int feature, Value value) {
    for (Candidate& candidate : list_)
      candidate.features[feature] = static_cast<float>(value(candidate.token));
  }
  void describe_place(int feature, float value) {
    describe(feature, [&](int32_t) { return value; });
  }

  std::vector<Candidate> take() { return std::move(list_); }

 private:
  std::vector<Candidate> list_;
};

void describe_copies(Candidates& candidates, const History& history, std::span<const Copied> copies) {
  float total_weight = 1e-9f;
  int best_length = 0;
  for (const Copied& copied : copies) {
    total_weight += copied.weight;
    best_length = std::max(best_length, copied.length);
  }
  const auto copied = [&](int32_t token) {
    const auto found = std::ranges::find(copies, token, &Copied::token);
    return found == copies.end() ? Copied{token} : *found;
  };
  const int32_t last = history.tokens().back();
  candidates.describe(kCopyLength, [&](int32_t token) { return log_of_count(copied(token).length); });
  candidates.describe(kCopyCount, [&](int32_t token) { return log_of_count(copied(token).count); });
  candidates.describe(kCopyShare, [&](int32_t token) { return copied(token).weight / total_weight; });
  // A mixer learns from short texts, and must not see larger counts in long ones.
  const auto occurrences = [&](int32_t token) {
    return log_of_count(std::min(history.occurrences(token).count, 16)) / 2;
  };
  candidates.describe(kOccurrences, occurrences);
  candidates.describe(kRecency, [&](int32_t token) {
    const int place = history.occurrences(token).last;
    return place < 0 ? 0 : 1 / std::sqrt(history.size() - place);
  });
  candidates.describe(kRepeatsLastToken, [&](int32_t token) { return token == last; });
  candidates.describe_place(kBestCopyLength, log_of_count(best_length));
  candidates.describe_place(kLastTokenOccurrences, occurrences(last));
}

// `best` is the head's likeliest token, with its log-probability.
void describe_prediction(Candidates& candidates, int32_t last, const Prediction& prediction,
                         const sampling::Scored& best) {
  const Head& head = *prediction.head;
  const auto knows = [&](int32_t token) { return head.index_of(token) < std::ssize(head.tokens()); };
  const float log_total = prediction.logits[best.token] - static_cast<float>(best.score);
  candidates.describe(kHeadKnowsIt, knows);
  candidates.describe(kHeadLogProbability, [&](int32_t token) {
    const float found =
        knows(token) ? prediction.logits[head.index_of(token)] - log_total : kLeastLogProbability;
    return std::max(found, kLeastLogProbability) / 4;
  });
  candidates.describe_place(kIsAfterGuess, prediction.is_after_guess);
  candidates.describe_place(kHeadKnowsLastToken, knows(last));
  candidates.describe_place(kBestLogProbability, static_cast<float>(best.score) / 2);
}

}  // namespace

std::vector<Candidate> candidates_after(const History& history, const NGrams& ngrams,
                                        const Prediction& prediction) {
  Candidates candidates;
  const std::vector<Copied> copies = history.copies();
  for (size_t rank = 0; rank < std::min(copies.size(), kFromCopies); ++rank)
    candidates.add(copies[rank].token);
  std::vector<sampling::Scored> predicted;
  if (prediction.head) {
    static const sampling::Passes& passes = sampling::passes_for("auto");
    predicted = sampling::Row(prediction.logits, passes).log_probabilities(0, kFromHead);
    // The last entry is that of the token that was asked about.
    for (size_t rank = 0; rank + 1 < predicted.size(); ++rank)
      candidates.add(prediction.head->tokens()[predicted[rank].token]);
  }
  Context contexts[kLongestContext];
  for (int length = std::min(kLongestContext, history.size()); length > 0; --length) {
    const Context& context = contexts[length - 1] = ngrams.find(history.tokens().last(length));
    for (const int32_t token : context.tokens.first(std::min(context.tokens.size(), kFromContext)))
      candidates.add(token);
  }

  describe_copies(candidates, history, copies);
  if (!predicted.empty()) describe_prediction(candidates, history.tokens().back(), prediction, predicted[0]);
  for (int index = 0; index < kLongestContext; ++index) {
    candidates.describe(kNGramRoot + index, [&](int32_t token) { return contexts[index].root_of(token); });
    candidates.describe_place(kNGramCount + index, log_of_count(contexts[index].count) / 3);
  }
  return candidates.take();
}

}  // namespace catlass::guessing
