#include "cpu/block/attention_block.h"

#include <cfloat>
#include <cmath>

#include "cpu/block/kv_cache.h"
#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kRowsAhead = 12;  // of a prefetch, where heads lie side by side

}  // namespace

Range keys_seen(const AttentionArgs& args, const QueryTile& tile) {
  Range keys;
  for (int64_t token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    keys = hull(keys, args.sequences[tile.batch].visible[token]);
  }
  return keys;
}

Range blocks_of(Range keys) {
  return keys.empty() ? Range{} : Range{keys.begin / kKeyBlock, ceil_div(keys.end, kKeyBlock)};
}

// Keys and values that a run has just written are in the CPU's cache. Others come from memory.
Upcoming locate(const AttentionArgs& args, const QueryTile& tile, Range keys, int64_t block) {
  const Heads &k = args.k, &v = args.v;
  const Sequence& sequence = args.sequences[tile.batch];
  const Range part = within(keys, block);
  const bool is_cache =
      sequence.pages || (args.append ? args.append->past_k.data == k.data : args.queries < part.size());
  if (!is_cache || part.empty() || k.token_stride != stored_size(k.dtype, args.head_size) ||
      v.token_stride != stored_size(v.dtype, args.value_size)) {
    return {};
  }
  const int64_t slot = sequence.slot(block * kKeyBlock + part.begin);
  return {static_cast<const char*>(k.at(tile.batch, tile.kv_head, slot)),
          static_cast<const char*>(v.at(tile.batch, tile.kv_head, slot)),
          part.size() * k.token_stride * static_cast<int64_t>(size_of(k.dtype))};
}

AttentionBlock::AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
    : group(args.q_heads / args.kv_heads),
      value_stride(round_up(args.value_size, kLanes)),
      args_(args),
      tiles_(tiles),
      visible_(max_tokens * group) {}

void AttentionBlock::select(const QueryTile& tile) {
  if (tile == tile_) return;
  tile_ = tile;
  keys_seen_ = keys_seen(args_, tile);
  queries_loaded_ = false;
  seen_by_all_ = keys_seen_;
  Range* row = visible_.data();
  for (int64_t token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    row = std::fill_n(row, group, sequence().visible[token]);
    seen_by_all_ = seen_by_all_.intersect(sequence().visible[token]);
  }
}

void AttentionBlock::clear(RowResults results) const {
  std::fill_n(results.states, rows(), SoftmaxState{-FLT_MAX, 0});
  std::fill_n(results.values, rows() * value_stride, 0.0f);
}

void AttentionBlock::attend(int64_t block, RowResults results, const Upcoming& next) {
  const Range keys = within(keys_seen_, block);
  if (keys.empty()) return;
  next_ = next;
  leaf_ = tile_.tokens.begin;
  if (!queries_loaded_) load_queries();
  queries_loaded_ = true;
  if (block * kKeyBlock + keys.end > sequence().shared_keys) return attend_branches(block, keys, results);
  load_block(block, keys);
  attend_rows(block, {0, rows()}, results);
}

// For a block in which the paths of a tree part. Its shared keys are loaded once, and the rest again for each
// branch: a run of tokens in which each follows the one before.
void AttentionBlock::attend_branches(int64_t block, Range keys, RowResults results) {
  const int64_t shared = (sequence().shared_keys - block * kKeyBlock) / kLanes * kLanes;
  const int64_t fork = std::max(shared, keys.begin);
  if (keys.begin < fork) load_block(block, {keys.begin, fork});
  int64_t first_row = 0;
  for (int64_t token = tile_.tokens.begin; token < tile_.tokens.end; ++token) {
    if (token + 1 < tile_.tokens.end && sequence().parents[token + 1] == token) continue;
    leaf_ = token;
    const Range tail = {fork, within(sequence().visible[leaf_], block).end};
    if (!tail.empty()) load_block(block, tail);
    const int64_t end_row = (token + 1 - tile_.tokens.begin) * group;
    attend_rows(block, {first_row, end_row}, results);
    first_row = end_row;
  }
}

void AttentionBlock::prefetch_token(const Heads& heads, int64_t token, int64_t size) const {
  if (token >= tile_.tokens.end || heads.head_stride != size) return;
  prefetch(heads.at(tile_.batch, tile_.kv_head * group, token), group * size * size_of(heads.dtype));
}

void AttentionBlock::load_rows(Range tokens, float* out, int64_t stride) const {
  for (int64_t head = 0; head < group; ++head)
    cpu::load_queries(args_, tile_.batch, head_of(head), tokens, tiles_, out + head * stride, group * stride);
}

const char* AttentionBlock::address_of(const Heads& heads, int64_t key) const {
  return static_cast<const char*>(heads.at(tile_.batch, tile_.kv_head, slot_of(key)));
}

void AttentionBlock::merge(RowResults results, RowResults block) const {
  for (const Range band : Chunks{{0, rows()}, kMostBandRows}) {
    const int64_t first = band.begin * value_stride;
    tiles_.merge({static_cast<int>(band.size()), value_stride, results.states + band.begin,
                  results.values + first, block.states + band.begin, block.values + first});
  }
}

void AttentionBlock::store(RowResults results) const {
  const int64_t tokens_ahead = ceil_div(kRowsAhead, group);
  const float* centre = args_.value_centres;
  if (centre) centre += (tile_.batch * args_.kv_heads + tile_.kv_head) * args_.value_size;
  for (int64_t token = tile_.tokens.begin, row = 0; token < tile_.tokens.end; ++token) {
    prefetch_token(args_.y, token + tokens_ahead, args_.value_size);
    for (int64_t head = tile_.kv_head * group; head < (tile_.kv_head + 1) * group; ++head, ++row) {
      const auto [largest, total] = results.states[row];
      const float sunk = args_.sinks ? std::exp(args_.sinks[head] - largest) : 0;
      const float factor = total == 0 ? 0.0f : 1.0f / (total + sunk);
      float* values = results.values + row * value_stride;
      if (centre) tiles_.add_scaled_row(centre, DType::kFloat32, total, args_.value_size, values);
      tiles_.store_scaled(values, factor, args_.y.at(tile_.batch, head, token), args_.y.dtype,
                          args_.value_size);
    }
  }
}

}  // namespace catlass::cpu
