// What the engine asks a guesser before a step, and what it gets.
#pragma once

#include <cstdint>
#include <span>

namespace catlass::guessing {

// As a parent: the last token before the tree.
constexpr int kRoot = -1;

struct Query {
  std::span<const float> hidden_state;  // from which the history's last token was picked, if there is a head
  std::span<const int32_t> forced;      // tokens that are sure to follow the history; the tree follows them
  std::span<const uint8_t> allowed;     // a bit for each token that may start the tree; empty allows all
  int max_guesses;
  float min_chance;
  bool can_branch;
  // How the request samples. `position` is that of the token after the history.
  float temperature;
  uint64_t key;
  int64_t position;
};

struct Guess {
  int32_t token;
  int parent;        // the index of an earlier guess, or kRoot
  float confidence;  // the chance that the token is right, if its parent is
};

constexpr int kMostCandidates = 20;
constexpr int kFeatures = 19;

// For each token of an answer but the last, the candidates after it, from which a mixer is learnt.
struct Examples {
  std::span<int32_t> tokens;  // [places][kMostCandidates], filled up with -1
  std::span<float> features;  // [places][kMostCandidates][kFeatures]
};

}  // namespace catlass::guessing
