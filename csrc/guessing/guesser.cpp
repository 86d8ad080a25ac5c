#include "guessing/guesser.h"

#include "sampling/noise.h"

namespace catlass::guessing {
namespace {

// The head reads its weights once for this many nodes, at the price of about this share of a token's time.
constexpr size_t kNodesAtOnce = 4;
constexpr float kHeadCost = 0.03f;
// The confidence that a node's best child is expected to have, unless the node's own is higher.
constexpr float kUsualConfidence = 0.4f;
// Log-odds times this are like the model's logits, to which sampling adds temperature * noise.
constexpr float kLogitsPerLogOdds = 1.8f;
// As the noise nears the log-odds' own scale, any token may be drawn, and the candidates' chances vanish.
constexpr float kMostNoise = 0.97f;
// One example in this many shows a mixer the head's prediction after a guess.
constexpr int kExamplesPerLaterOne = 3;

bool is_allowed(std::span<const uint8_t> bits, int32_t token) {
  return bits.empty() || (token / 8 < std::ssize(bits) && bits[token / 8] >> token % 8 & 1);
}

std::span<const float> row_of(std::span<const float> rows, size_t row, size_t width) {
  return rows.subspan(row * width, width);
}

}  // namespace

// Grows one tree. Each round gives children to the likeliest nodes that have none yet.
class Guesser::Search {
 public:
  Search(const Guesser& guesser, History& history, const Query& query)
      : guesser_(guesser), head_(guesser.head_), history_(history), query_(query), length_(history.size()) {}
  ~Search() { cut_history(length_); }

  std::vector<Guess> run() {
    start();
    for (std::vector<int> round = next_round(); !round.empty(); round = next_round()) expand(round);
    std::vector<Guess> guesses;
    std::vector<int> numbers(nodes_.size(), kRoot);
    for (const int index : ranked_) {
      numbers[index] = static_cast<int>(guesses.size());
      guesses.push_back({nodes_[index].token, numbers[nodes_[index].parent], nodes_[index].confidence});
    }
    return guesses;
  }

 private:
  struct Node {
    int32_t token;
    int parent;
    int depth;
    float confidence;
    float chance;
    bool is_expanded = false;
    std::vector<float> state = {};  // the head's, once the node is expanded
  };

  // Node 0 is the last token that is known or forced.
  void start() {
    const int32_t last = history_.tokens().back();
    std::vector<float> state;
    if (head_) state = head_->first_states(query_.hidden_state, {&last, 1});
    for (const int32_t token : query_.forced) {
      history_.push(token);
      if (head_) state = head_->later_states(state, {&token, 1});
    }
    nodes_.push_back({history_.tokens().back(), kRoot, 0, 1, 1});
    add_children({0}, state);
  }

  void expand(const std::vector<int>& round) {
    std::vector<float> states;
    std::vector<int32_t> tokens;
    for (const int index : round) {
      const std::vector<float>& state = nodes_[nodes_[index].parent].state;
      states.insert(states.end(), state.begin(), state.end());
      tokens.push_back(nodes_[index].token);
    }
    add_children(round, head_ ? head_->later_states(states, tokens) : states);
  }

  void add_children(const std::vector<int>& round, std::span<const float> states) {
    const std::vector<float> logits = head_ ? head_->logits(states) : std::vector<float>();
    const int base = length_ + static_cast<int>(query_.forced.size());
    for (size_t row = 0; row < round.size(); ++row) {
      const int index = round[row];
      nodes_[index].is_expanded = true;
      push_path(index);
      Prediction prediction;
      if (head_) {
        const auto state = row_of(states, row, head_->state_size());
        nodes_[index].state.assign(state.begin(), state.end());
        prediction = {&*head_, row_of(logits, row, head_->tokens().size()), history_.size() > length_};
      }
      adopt(index, guesser_.odds_after(history_, prediction));
      cut_history(base);
    }
  }

  void adopt(int parent, std::vector<Odds> children) {
    if (history_.size() == length_)
      std::erase_if(children, [&](const Odds& child) { return !is_allowed(query_.allowed, child.token); });
    const float others = add_noise(children);
    float total = others;
    for (const Odds& child : children) total += std::exp(child.log_odds);
    // Odds that have overflowed, or that are no numbers, say nothing.
    if (!std::isfinite(total)) return;
    std::ranges::stable_sort(children, std::greater(), &Odds::log_odds);
    for (const Odds& child : children) {
      const float confidence = std::exp(child.log_odds) / total;
      const float chance = nodes_[parent].chance * confidence;
      if (chance <= threshold()) return;
      const auto is_likelier = [&](int other) { return nodes_[other].chance >= chance; };
      ranked_.insert(std::ranges::partition_point(ranked_, is_likelier), static_cast<int>(nodes_.size()));
      nodes_.push_back({child.token, parent, nodes_[parent].depth + 1, confidence, chance});
      if (std::ssize(ranked_) > query_.max_guesses) ranked_.pop_back();
      if (!query_.can_branch) return;
    }
  }

  // Adds the noise that the sampler will use. Returns what noise does on average to all other tokens' odds.
  float add_noise(std::vector<Odds>& children) const {
    if (query_.temperature == 0) return 1;
    const float share = std::min(query_.temperature / kLogitsPerLogOdds, kMostNoise);
    const sampling::Noise noise(query_.key, query_.position + history_.size() - length_);
    for (Odds& child : children) child.log_odds += share * noise.gumbel(child.token);
    return std::tgamma(1 - share);
  }

  // A new node must be likelier than this.
  float threshold() const {
    return std::ssize(ranked_) < query_.max_guesses ? query_.min_chance : nodes_[ranked_.back()].chance;
  }

  // Empty if the children that it is expected to bring do not pay for it.
  std::vector<int> next_round() const {
    std::vector<int> round;
    float gain = 0;
    for (const int index : ranked_) {
      const Node& node = nodes_[index];
      const float childs_chance = node.chance * std::max(node.confidence, kUsualConfidence);
      if (node.is_expanded || childs_chance <= threshold()) continue;
      round.push_back(index);
      gain += childs_chance - threshold();
      if (round.size() == kNodesAtOnce) break;
    }
    return head_ && gain < kHeadCost ? std::vector<int>() : round;
  }

  void push_path(int index) {
    if (index == 0) return;
    push_path(nodes_[index].parent);
    history_.push(nodes_[index].token);
  }

  void cut_history(int length) {
    while (history_.size() > length) history_.pop();
  }

  const Guesser& guesser_;
  const std::optional<Head>& head_;
  History& history_;
  const Query& query_;
  const int length_;  // of the history, without forced and guessed tokens
  std::vector<Node> nodes_;
  std::vector<int> ranked_;  // the nodes that are worth checking, the likeliest first
};

Guesser::Guesser(const Tables& tables, int64_t vocabulary, int64_t hidden_size, const Options& options)
    : vocabulary_(vocabulary) {
  if (tables.has("ngrams.keys")) ngrams_.emplace(tables, vocabulary);
  if (tables.has("head.tokens")) head_.emplace(tables, vocabulary, hidden_size, options);
  if (tables.has("mixer.bias")) mixer_.emplace(tables);
  if ((head_ || mixer_) && !ngrams_) fail("it has no tensor 'ngrams.keys'");
}

void Guesser::check_tokens(std::span<const int32_t> tokens) const {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocabulary_) fail("the token ", token, " is outside the guesser's vocabulary");
  }
}

std::vector<Guess> Guesser::guess(History& history, const Query& query) const {
  if (history.size() == 0 || query.max_guesses < 1) return {};
  check_tokens(history.tokens().last(1));
  check_tokens(query.forced);
  if (head_ && std::ssize(query.hidden_state) != head_->hidden_size())
    fail("the hidden state has ", query.hidden_state.size(), " elements, not ", head_->hidden_size());
  return Search(*this, history, query).run();
}

std::vector<Guesser::Odds> Guesser::odds_after(const History& history, const Prediction& prediction) const {
  std::vector<Odds> odds;
  if (mixer_) {
    for (const Candidate& candidate : candidates_after(history, *ngrams_, prediction))
      odds.push_back({candidate.token, mixer_->log_odds(candidate)});
    return odds;
  }
  // With nothing learnt, a lone copy of one token goes on about one time in six, and one of eight in five of
  // six.
  const std::vector<Copied> copies = history.copies();
  float total_weight = 0;
  for (const Copied& copied : copies) total_weight += copied.weight;
  for (const Copied& copied : copies) {
    const float lone_odds = 0.2f * std::pow(static_cast<float>(copied.length), 1.5f);
    odds.push_back(
        {copied.token, std::log(lone_odds * std::sqrt(copied.count * copied.weight / total_weight))});
  }
  return odds;
}

void Guesser::write_examples(std::span<const int32_t> prompt, std::span<const int32_t> answer,
                             std::span<const float> hidden_states, const Examples& examples) const {
  const size_t places = answer.size() - 1;
  check_tokens(prompt);
  check_tokens(answer);
  if (answer.size() < 2 || !ngrams_ || examples.tokens.size() != places * kMostCandidates ||
      examples.features.size() != examples.tokens.size() * kFeatures ||
      (head_ && hidden_states.size() != answer.size() * head_->hidden_size()))
    fail("examples need n-grams, an answer of several tokens, and arrays that suit it");
  std::vector<float> first_logits, later_logits;
  if (head_) {
    const std::vector<float> states = head_->first_states(hidden_states, answer);
    first_logits = head_->logits(states);
    const auto before = std::span(states).first(places * head_->state_size());
    later_logits = head_->logits(head_->later_states(before, answer.subspan(1)));
  }
  History history;
  for (const int32_t token : prompt) history.push(token);
  std::ranges::fill(examples.tokens, -1);
  std::ranges::fill(examples.features, 0.f);
  for (size_t place = 0; place < places; ++place) {
    history.push(answer[place]);
    Prediction prediction;
    if (head_ && place % kExamplesPerLaterOne == 1) {
      prediction = {&*head_, row_of(later_logits, place - 1, head_->tokens().size()), true};
    } else if (head_) {
      prediction = {&*head_, row_of(first_logits, place, head_->tokens().size()), false};
    }
    size_t slot = place * kMostCandidates;
    for (const Candidate& candidate : candidates_after(history, *ngrams_, prediction)) {
      examples.tokens[slot] = candidate.token;
      std::ranges::copy(candidate.features, &examples.features[slot++ * kFeatures]);
    }
  }
}

}  // namespace catlass::guessing
