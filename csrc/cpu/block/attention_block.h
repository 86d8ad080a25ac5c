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
};

// The softmax states and weighted values of some rows.
struct RowResults {
  SoftmaxState* states;
  float* values;  // AttentionBlock::value_stride apart
};

// The key blocks that any of the tile's queries sees.
Range key_blocks(const AttentionArgs& args, const QueryTile& tile);

// One lane's working memory.
class AttentionBlock {
 public:
  AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens);

  void select(const QueryTile& tile);
  void clear(RowResults results) const;
  // Merges the selected tile's attention over one block of keys into `results`.
  void attend(int64_t block, RowResults results);
  void merge(RowResults results, RowResults block) const;
  // Normalizes and writes the output.
  void store(RowResults results) const;

  const int64_t group;
  const int64_t value_stride;

 private:
  struct Ahead {
    const char* keys = nullptr;
    const char* values = nullptr;
  };

  int64_t rows() const { return tile_.tokens.size() * group; }
  Range visible(int64_t row, int64_t block) const;
  void load_queries();
  void* result_of(int64_t row) const;
  const char* place(const Heads& heads, int64_t key) const;
  // Where the next block lies, if it is worth fetching.
  Ahead following(int64_t block) const;
  void load_keys(int64_t first_key, Range keys, const char* ahead);
  bool scores_directly(int64_t first_key, Range keys) const;
  void score(int64_t first_row, int height, Range keys);
  DenseProduct load_values(int64_t first_key, Range keys);
  const float* load_mask(int64_t row, int64_t first_key, Range keys);
  void weigh_values(DenseProduct values, const Range* seen, int height);

  const AttentionArgs& args_;
  const Tiles& tiles_;
  const int64_t key_stride_;
  QueryTile tile_ = {};
  bool queries_loaded_ = false;
  Buffer<float> memory_;
  float *queries_, *keys_, *values_, *scores_, *weighted_, *mask_, *gathered_;
};

}  // namespace catlass::cpu
