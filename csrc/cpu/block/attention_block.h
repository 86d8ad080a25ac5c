// Flash attention for the queries that share one KV head, one block of keys at a time.
//
// Every block starts a softmax of its own, which is then merged into the row's in order of position. So a
// row gets the same bits whether one task walks all the blocks or many tasks take one each.
#pragma once

#include "core/buffer.h"
#include "cpu/tile/tiles.h"
#include "ops/attention.h"

namespace catlass::cpu {

// Some tokens of one sequence, with every query head of one KV head. Rows run over heads first.
struct QueryTile {
  int64_t batch;
  int64_t kv_head;
  Range tokens;

  bool operator==(const QueryTile& other) const {
    return batch == other.batch && kv_head == other.kv_head && tokens.begin == other.tokens.begin &&
           tokens.end == other.tokens.end;
  }
};

// The softmax states and weighted values of some rows.
struct RowResults {
  SoftmaxState* states;
  float* values;  // AttentionBlock::value_stride apart
};

// The smallest range that holds the keys of all the tile's queries, and the blocks that it touches.
Range keys_seen(const AttentionArgs& args, const QueryTile& tile);
Range blocks_of(Range keys);

// Where the tile's `keys` lie within one block, if they are worth prefetching.
Upcoming locate(const AttentionArgs& args, const QueryTile& tile, Range keys, int64_t block);

// The part of `keys` that lies in a block, counted from the block's start.
inline Range within(Range keys, int64_t block) {
  return Range{keys.begin - block * kKeyBlock, keys.end - block * kKeyBlock}.intersect({0, kKeyBlock});
}

// The smallest range that holds both; an empty one adds nothing.
inline Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

// One lane's working memory. A subclass does the two products.
class AttentionBlock {
 public:
  virtual ~AttentionBlock() = default;

  void select(const QueryTile& tile);
  void clear(RowResults results) const;
  // Merges the selected tile's attention over one block of keys into `results`, and prefetches `next`.
  void attend(int64_t block, RowResults results, const Upcoming& next);
  void merge(RowResults results, RowResults block) const;
  // Normalizes and writes the output.
  void store(RowResults results) const;

  const int64_t group;
  const int64_t value_stride;

 protected:
  AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens);

  virtual void load_queries() = 0;
  // Readies some keys of a block, and their values, for the products. `keys` count from the block's start.
  // A later call may replace the block's tail, from a multiple of 16 keys on.
  virtual void load_block(int64_t block, Range keys) = 0;
  // Merges the attention of some rows over the loaded block into `results`.
  virtual void attend_rows(int64_t block, Range wanted, RowResults results) = 0;

  int64_t rows() const { return tile_.tokens.size() * group; }
  int64_t head_of(int64_t row) const { return tile_.kv_head * group + row % group; }
  int64_t token_of(int64_t row) const { return tile_.tokens.begin + row / group; }
  const Sequence& sequence() const { return args_.sequences[tile_.batch]; }
  // Reads the queries of some tokens, rotated and scaled, into rows that are `stride` apart.
  void load_rows(Range tokens, float* out, int64_t stride) const;
  int64_t slot_of(int64_t key) const { return sequence().slot(key, leaf_); }
  const char* address_of(const Heads& heads, int64_t key) const;

  const AttentionArgs& args_;
  const Tiles& tiles_;
  QueryTile tile_ = {};
  Buffer<Range> visible_;  // the keys that each row sees
  Range seen_by_all_;
  Upcoming next_;

 private:
  void attend_branches(int64_t block, Range keys, RowResults results);
  void prefetch_token(const Heads& heads, int64_t token, int64_t size) const;

  Range keys_seen_;
  int64_t leaf_ = 0;  // in a tree, keys are read along the path to this query
  bool queries_loaded_ = false;
};

// With fp32 products, on keys and values of any type.
std::unique_ptr<AttentionBlock> make_float_attention(const AttentionArgs& args, const Tiles& tiles,
                                                     int64_t max_tokens);
// With integer products, on an int8 cache.
std::unique_ptr<AttentionBlock> make_int8_attention(const AttentionArgs& args, const Tiles& tiles,
                                                    int64_t max_tokens);

}  // namespace catlass::cpu
