// One row of logits: its filters, its best tokens and their log-probabilities.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "core/buffer.h"
#include "sampling/passes.h"

namespace catlass::sampling {

struct Scored {
  int32_t token;
  double score;
};

// Each filter applies to what the one before has kept. The defaults keep every token above -inf.
struct Filters {
  int64_t top_k = std::numeric_limits<int64_t>::max();  // of equal logits, the lower ids are kept
  double top_p = 1;                                     // equal logits are all kept, or none
  double min_p = 0;
};

// The logits must outlive the row. Its methods return no token unless `largest` is finite.
class Row {
 public:
  Row(std::span<const float> logits, const Passes& passes);

  // NaN if any logit is NaN.
  float largest() const { return largest_; }

  // Up to `count` tokens with their logits, the largest first. Of equal ones, the lower id comes first.
  std::vector<Scored> likeliest(int64_t count) const;
  // The same by logit / temperature + noise, among the tokens that the filters keep. The first is a draw.
  std::vector<Scored> draw(int64_t count, double temperature, const Filters& filters,
                           const Noise& noise) const;
  // The log-probabilities of the `count` likeliest tokens, and then that of `token`.
  std::vector<Scored> log_probabilities(int32_t token, int64_t count) const;

 private:
  // Keeps the tokens whose logits are above `floor`, and those at it up to the id `last_tied`.
  struct Cut {
    float floor = std::numeric_limits<float>::lowest();
    int64_t last_tied = std::numeric_limits<int64_t>::max();
  };

  int64_t size() const { return std::ssize(logits_); }
  int64_t blocks() const { return ceil_div(size(), kBlock); }
  std::span<const float> block(int64_t index) const;
  int32_t first_largest() const;
  int64_t gather(Side side, float pivot, float* out) const;
  float floor_for(int64_t count) const;
  int64_t nth_equal(float logit, int64_t number) const;
  Cut cut(const Filters& filters, Scaling scaling) const;

  std::span<const float> logits_;
  const Passes& passes_;
  Buffer<float> maxima_;  // of each block; most blocks need no second look
  float largest_;
};

}  // namespace catlass::sampling
