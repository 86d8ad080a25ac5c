// New tokens of several sequences, end to end, whose keys lie in a pool of pages.
#pragma once

#include <deque>

#include "ops/attention.h"

namespace catlass {

// The numbers of an optional input with one for each new token. Null if the input is left out or empty.
const int64_t* per_token(const char* name, const Tensor& input, int64_t tokens);

// Row `index` of a block table, checked to hold a page of the pool for each of a sequence's keys.
const int32_t* checked_pages(const Tensor& block_table, int64_t index, int64_t keys, int64_t pages,
                             int64_t page_tokens);

class PagedBatch {
 public:
  // Checks every length, and every page that is in use.
  PagedBatch(const Tensor& block_table, const Tensor& q_lens, const Tensor& kv_lens, int64_t tokens,
             int64_t pages, int64_t page_tokens);

  // Fills in the sequences. A token sees the cached keys and its ancestors: by default, all tokens before it.
  void describe(int64_t window, AttentionArgs& args, const int64_t* parents = nullptr) const;
  // After that, lets each token also see as many of the following ones as `ahead` says.
  static void look_ahead(const int64_t* ahead, AttentionArgs& args);
  // Views an array with one entry for each new token. The view is valid as long as this batch.
  Heads by_token(const void* data, DType type, int64_t head_stride, int64_t token_stride);
  // Likewise for a tensor [tokens, width], whose heads of `size` start at column `first`.
  Heads token_major(const Tensor& x, int64_t size, int64_t first) {
    return by_token(advance(x.data, x.dtype, first), x.dtype, size, x.shape[1]);
  }
  // Sets args.append, for pools that already hold the past.
  static void append(const Heads& new_k, const Heads& new_v, AttentionArgs& args);

 private:
  std::span<const int64_t> q_lens_, kv_lens_;
  const int32_t* table_;
  int64_t table_width_ = 0, page_tokens_;
  std::deque<std::vector<int64_t>> starts_;
};

}  // namespace catlass
