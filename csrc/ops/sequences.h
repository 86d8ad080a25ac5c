// Sequences of unequal lengths, whose keys may lie in pages or be chosen by the block.
#pragma once

#include <functional>

#include "ops/attention.h"

namespace catlass {

enum class CausalMask { kNone, kTopLeft, kBottomRight };
constexpr const char* kCausalMaskNames[] = {"none", "causal_top_left", "causal_bottom_right"};

// The first two hold sequences, end to end or padded; the others are pools of pages.
enum class TokenLayout { kTnd, kBnsd, kTokenMajor, kHeadMajor, kNz };

// Queries, keys, values or outputs.
struct TokenStore {
  TokenStore(const char* name, const Tensor& tensor, TokenLayout layout);

  // Reads q_lens or kv_lens, and checks them against what is stored.
  std::vector<int64_t> read_lengths(const char* lengths_name, const Tensor& lengths) const;
  bool is_paged() const { return layout >= TokenLayout::kTokenMajor; }
  // Whether the two hold the same tokens of the same heads.
  void require_same_tokens(const TokenStore& other) const;

  const char* name;
  Tensor tensor;
  TokenLayout layout;
  Heads view;
  int64_t heads, size;
  int64_t outer;   // sequences, pages, or 1
  int64_t tokens;  // in each of those
};

struct BlockSelection {
  Tensor indices, counts;
  int64_t query_block, key_block;
};

struct SequenceBatch {
  TokenStore q, k, v, y;
  std::optional<TokenStore> q_tail, k_tail;
  Tensor q_lens, kv_lens, block_table;
  std::optional<BlockSelection> selection;
  CausalMask mask;
  float scale;

  // Checks every length and index, and calls `run` one or more times to fill y.
  void lower(const std::function<void(const AttentionArgs&)>& run) const;
};

}  // namespace catlass
