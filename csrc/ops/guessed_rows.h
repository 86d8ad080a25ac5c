// The guesses among a recurrent layer's new tokens. A state cannot forget a token, so guesses stay out of it.
// Their inputs are saved instead, and the next run first adds those that proved right.
#pragma once

#include <span>
#include <vector>

#include "ops/token_runs.h"

namespace catlass {

class GuessedRows {
 public:
  // A part of a tree that does not fork. It goes on from the state numbered `forks`, and leaves the one
  // numbered `forks + 1`. State 0 is the sequence's own, after its certain tokens.
  struct Stretch {
    std::vector<Range> runs;
    int64_t forks;
    bool is_leaf = false;  // no stretch goes on from it
  };
  struct Sequence {
    std::vector<Range> accepted;     // rows of `past`
    Range certain;                   // the new tokens that enter the state; the guesses follow them
    std::vector<Stretch> stretches;  // depth first, so that a state lasts for as long as it is needed
  };
  // An input that is saved: the first `width` elements of each row.
  struct Source {
    const float* data;
    int64_t stride;
    int64_t width;
  };
  struct Inputs {
    Tensor parents, guess_counts, accepted, past_guesses;
  };

  // A saved row holds the sources' rows side by side. `present` has the shape of past_guesses, and may be it.
  GuessedRows(const TokenRuns& tokens, const Inputs& inputs, std::vector<Source> sources, float* present);

  // Whether nothing is guessed or accepted, so that a kernel need not know of this.
  bool empty() const { return is_empty_; }
  const Sequence& of(int64_t sequence) const { return sequences_[sequence]; }
  // How many states the stretches of one sequence need, besides its own.
  int64_t spare_states() const { return spare_states_; }
  const float* past() const { return past_; }
  int64_t width() const { return width_; }

  int64_t count() const { return std::ssize(saves_); }
  // Saves one of the count() guesses. Call it only when nothing reads past() any more.
  void save(int64_t guess) const;

 private:
  struct Save {
    int64_t row, slot;
  };

  void add_sequence(Range rows, const Inputs& inputs);

  std::vector<Source> sources_;
  const float* past_;
  float* present_;
  int64_t width_ = 0;
  int64_t spare_states_ = 0;
  bool is_empty_ = true;
  std::vector<Sequence> sequences_;
  std::vector<Save> saves_;
};

}  // namespace catlass
