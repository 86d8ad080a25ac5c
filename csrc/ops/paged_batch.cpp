#include "ops/paged_batch.h"

#include "ops/token_runs.h"

namespace catlass {

const int64_t* per_token(const char* name, const Tensor& input, int64_t tokens) {
  if (!input || input.shape.count() == 0) return nullptr;
  if (input.shape != Shape{tokens})
    fail(name, " has shape ", input.shape, ", but must be empty or [", tokens, "], one for each new token");
  return static_cast<const int64_t*>(input.data);
}

const int32_t* checked_pages(const Tensor& block_table, int64_t index, int64_t keys, int64_t pages,
                             int64_t page_tokens) {
  const int64_t width = block_table.shape[1];
  if (const int64_t room = checked_product(width, page_tokens); keys > room)
    fail("kv_lens[", index, "] is ", keys, ", but a row of block_table covers ", room, " tokens");
  const int32_t* row = static_cast<const int32_t*>(block_table.data) + index * width;
  for (int64_t entry = 0; entry * page_tokens < keys; ++entry) {
    if (row[entry] < 0 || row[entry] >= pages)
      fail("block_table[", index, ", ", entry, "] is ", row[entry], ", but the pool has ", pages, " pages");
  }
  return row;
}

PagedBatch::PagedBatch(const Tensor& block_table, const Tensor& q_lens, const Tensor& kv_lens, int64_t tokens,
                       int64_t pages, int64_t page_tokens)
    : table_(static_cast<const int32_t*>(block_table.data)), page_tokens_(page_tokens) {
  if (block_table.shape.rank() != 2 || q_lens.shape != Shape{block_table.shape[0]} ||
      kv_lens.shape != q_lens.shape) {
    fail("block_table, q_lens and kv_lens have shapes ", block_table.shape, ", ", q_lens.shape, " and ",
         kv_lens.shape, ", but need [B, pages], [B] and [B]");
  }
  const size_t count = q_lens.shape[0];
  q_lens_ = {static_cast<const int64_t*>(q_lens.data), count};
  kv_lens_ = {static_cast<const int64_t*>(kv_lens.data), count};
  table_width_ = block_table.shape[1];
  TokenRuns::ragged(q_lens, tokens);  // checks q_lens
  for (size_t index = 0; index < count; ++index) {
    if (kv_lens_[index] < q_lens_[index])
      fail("kv_lens[", index, "] is ", kv_lens_[index], ", but must count the ", q_lens_[index],
           " new tokens");
    checked_pages(block_table, index, kv_lens_[index], pages, page_tokens);
  }
}

void PagedBatch::describe(int64_t window, AttentionArgs& args, const int64_t* parents) const {
  args.sequences.resize(q_lens_.size());
  for (size_t index = 0; index < q_lens_.size(); ++index) {
    Sequence& sequence = args.sequences[index];
    sequence.pages = table_ + index * table_width_;
    sequence.page_tokens = page_tokens_;
    sequence.append_slot = kv_lens_[index] - q_lens_[index];
    sequence.parents = parents;
    sequence.visible.reserve(q_lens_[index]);
    for (int64_t token = 0; token < q_lens_[index]; ++token) {
      const int64_t parent = parents ? *parents++ : token - 1;
      if (parent < -1 || parent >= token)
        fail("parents holds ", parent, " for new token ", token, " of sequence ", index,
             ", but needs -1 or an earlier new token of that sequence");
      const int64_t depth = parent < 0 ? sequence.append_slot : sequence.visible[parent].end;
      sequence.visible.push_back(last_keys(depth + 1, window));
      if (parent != token - 1) sequence.shared_keys = std::min(sequence.shared_keys, depth);
    }
    args.queries = std::max(args.queries, q_lens_[index]);
  }
}

void PagedBatch::look_ahead(const int64_t* ahead, AttentionArgs& args) {
  for (Sequence& sequence : args.sequences) {
    const bool is_chain = sequence.shared_keys == INT64_MAX;
    for (int64_t later = std::ssize(sequence.visible) - 1; Range& keys : sequence.visible) {
      const int64_t most = is_chain ? later-- : 0;
      if (*ahead < 0 || *ahead > most) {
        fail("ahead holds ", *ahead, ", but needs 0 to ", most,
             is_chain ? ", the new tokens after that one in its sequence" : " in a tree");
      }
      keys.end += *ahead++;
    }
  }
}

Heads PagedBatch::by_token(const void* data, DType type, int64_t head_stride, int64_t token_stride) {
  std::vector<int64_t>& starts = starts_.emplace_back(1);
  for (const int64_t queries : q_lens_) starts.push_back(starts.back() + queries * token_stride);
  return {const_cast<void*>(data), type, 0, head_stride, token_stride, starts.data()};
}

void PagedBatch::append(const Heads& new_k, const Heads& new_v, AttentionArgs& args) {
  args.append = {new_k, new_v, args.k, args.v, args.queries, 0, args.queries, /*ragged=*/true};
}

}  // namespace catlass
