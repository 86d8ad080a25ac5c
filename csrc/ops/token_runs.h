// Which rows of a tensor hold each sequence's new tokens.
#pragma once

#include <span>
#include <vector>

#include "core/tensor.h"

namespace catlass {

// Checks the size of a padded batch, and the shape of its mask if it has one.
void check_padded_batch(int64_t sequences, int64_t tokens, const Tensor& mask);

class TokenRuns {
 public:
  // Each sequence has `tokens` rows. A mask [sequences, tokens or more] may call some padding, by its last
  // columns.
  static TokenRuns padded(int64_t sequences, int64_t tokens, const Tensor& mask = {});
  // The sequences lie end to end, and fill `rows`.
  static TokenRuns ragged(const Tensor& lengths, int64_t rows);

  int64_t sequences() const { return std::ssize(ends_) - 1; }
  // A sequence's stretches of adjacent rows, in order. None is empty.
  std::span<const Range> of(int64_t sequence) const {
    return std::span(runs_).subspan(ends_[sequence], ends_[sequence + 1] - ends_[sequence]);
  }
  // Zeros the rows of padding, in a tensor with rows of `width`.
  void clear_padding(float* y, int64_t width) const;

  int64_t rows = 0;

 private:
  std::vector<Range> runs_;
  std::vector<size_t> ends_ = {0};
};

}  // namespace catlass
