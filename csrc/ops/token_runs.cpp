#include "ops/token_runs.h"

namespace catlass {
namespace {

// Each sequence takes memory, even where the tensors are empty.
constexpr int64_t kMaxSequences = 1 << 22;

}  // namespace

void check_padded_batch(int64_t sequences, int64_t tokens, const Tensor& mask) {
  if (sequences > kMaxSequences)
    fail("there are ", sequences, " sequences, and the limit is ", kMaxSequences);
  if (mask && (mask.shape.rank() != 2 || mask.shape[0] != sequences || mask.shape[1] < tokens))
    fail("attention_mask has shape ", mask.shape, ", but needs [", sequences, ", past tokens + ", tokens,
         "]");
}

TokenRuns TokenRuns::padded(int64_t sequences, int64_t tokens, const Tensor& mask) {
  check_padded_batch(sequences, tokens, mask);
  TokenRuns result;
  result.rows = checked_product(sequences, tokens);
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    const int64_t first_row = sequence * tokens;
    const int64_t* flags =
        mask ? static_cast<const int64_t*>(mask.data) + (sequence + 1) * mask.shape[1] - tokens : nullptr;
    if (!mask && tokens > 0) result.runs_.push_back({first_row, first_row + tokens});
    for (int64_t token = 0; mask && token < tokens; ++token) {
      if (flags[token] & ~int64_t{1})
        fail("attention_mask holds ", flags[token], ", but may hold only 0 and 1");
      if (!flags[token]) continue;
      if (token == 0 || !flags[token - 1]) result.runs_.push_back({first_row + token, 0});
      result.runs_.back().end = first_row + token + 1;
    }
    result.ends_.push_back(result.runs_.size());
  }
  return result;
}

TokenRuns TokenRuns::ragged(const Tensor& lengths, int64_t rows) {
  if (lengths.shape.rank() != 1) fail("q_lens has shape ", lengths.shape, ", but needs one axis");
  TokenRuns result;
  for (int64_t sequence = 0; sequence < lengths.shape[0]; ++sequence) {
    const int64_t length = static_cast<const int64_t*>(lengths.data)[sequence], left = rows - result.rows;
    if (length < 0 || length > left)
      fail("q_lens[", sequence, "] is ", length, ", but ", left, " of the ", rows,
           " new tokens are left for it");
    if (length > 0) result.runs_.push_back({result.rows, result.rows + length});
    result.rows += length;
    result.ends_.push_back(result.runs_.size());
  }
  if (result.rows < rows) fail("q_lens adds up to ", result.rows, ", but there are ", rows, " new tokens");
  return result;
}

void TokenRuns::clear_padding(float* y, int64_t width) const {
  int64_t row = 0;
  for (const Range& run : runs_) {
    std::fill(y + row * width, y + run.begin * width, 0.0f);
    row = run.end;
  }
  std::fill(y + row * width, y + rows * width, 0.0f);
}

}  // namespace catlass
