#include "cpu/block/attention_block.h"

#include <cfloat>
#include <cmath>

#include "cpu/block/kv_cache.h"
#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kRowsAhead = 8;  // of a prefetch, where heads lie side by side

// The smallest range that holds both; an empty one adds nothing.
Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

Range keys_seen(const AttentionArgs& args, const QueryTile& tile) {
  Range keys;
  for (int64_t token = tile.tokens.begin; token < tile.tokens.end; ++token) {
    keys = hull(keys, args.sequences[tile.batch].visible[token]);
  }
  return keys;
}

// The part of `keys` that lies in a block, counted from the block's start.
Range within(Range keys, int64_t block) {
  return Range{keys.begin - block * kKeyBlock, keys.end - block * kKeyBlock}.intersect({0, kKeyBlock});
}

}  // namespace

Range key_blocks(const AttentionArgs& args, const QueryTile& tile) {
  const Range keys = keys_seen(args, tile);
  return keys.empty() ? Range{} : Range{keys.begin / kKeyBlock, ceil_div(keys.end, kKeyBlock)};
}

AttentionBlock::AttentionBlock(const AttentionArgs& args, const Tiles& tiles)
    : group(args.q_heads / args.kv_heads),
      value_stride(round_up(args.value_size, kLanes)),
      args_(args),
      tiles_(tiles) {}

void AttentionBlock::select(const QueryTile& tile) {
  queries_loaded_ &=
      tile.batch == tile_.batch && tile.kv_head == tile_.kv_head && tile.tokens.begin == tile_.tokens.begin;
  tile_ = tile;
  keys_seen_ = keys_seen(args_, tile);
  leaf_ = tile.tokens.begin;
}

Range AttentionBlock::keys_in(int64_t block) const { return within(keys_seen_, block); }

void AttentionBlock::clear(RowResults results) const {
  std::fill_n(results.states, rows(), SoftmaxState{-FLT_MAX, 0});
  std::fill_n(results.values, rows() * value_stride, 0.0f);
}

void AttentionBlock::attend(int64_t block, RowResults results) {
  const Range keys = keys_in(block);
  if (keys.empty()) return;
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

void AttentionBlock::load_query(int64_t row, float* out) const {
  if (const int64_t later = row + kRowsAhead; later < rows())
    prefetch(args_.q.at(tile_.batch, head_of(later), token_of(later)),
             args_.head_size * size_of(args_.q.dtype));
  const float scale = args_.scale_of(tile_.batch, token_of(row));
  load_rotated(args_, args_.q, tile_.batch, head_of(row), token_of(row), tiles_, out);
  for (int64_t d = 0; d < args_.head_size; ++d) out[d] *= scale;
}

AttentionBlock::Band AttentionBlock::band_at(int64_t first_row, int tile_rows, int64_t block,
                                             Range wanted) const {
  const int height = static_cast<int>(std::min<int64_t>(tile_rows, rows() - first_row));
  Band band = {first_row, height, {}, {}};
  Range any = {kKeyBlock, 0};
  wanted = wanted.intersect({first_row, first_row + height});
  // Stepping through the heads avoids a division for each row.
  const Range* visible = &sequence().visible[token_of(wanted.begin)];
  for (int64_t row = wanted.begin, head = wanted.begin % group; row < wanted.end; ++row) {
    const Range seen = within(*visible, block);
    band.seen[row - first_row] = seen;
    if (!seen.empty()) any = {std::min(any.begin, seen.begin), std::max(any.end, seen.end)};
    if (++head == group) {
      head = 0;
      ++visible;
    }
  }
  band.any = any;
  const bool is_last_block = (block + 1) * kKeyBlock >= keys_seen_.end;
  for (int row = 0; is_last_block && rows() > tile_rows && row < height; ++row)
    prefetch(result_of(first_row + row), args_.value_size * size_of(args_.y.dtype));
  return band;
}

const char* AttentionBlock::address_of(const Heads& heads, int64_t key) const {
  return static_cast<const char*>(heads.at(tile_.batch, tile_.kv_head, slot_of(key)));
}

// Only a cache that is paged or kept in place comes from memory; other keys and values were just written.
AttentionBlock::Ahead AttentionBlock::following(int64_t block) const {
  const Heads &k = args_.k, &v = args_.v;
  const int64_t next = (block + 1) * kKeyBlock;
  const bool is_cache = sequence().pages || (args_.append && args_.append->past_k.data == k.data);
  const bool streams = is_cache && next < keys_seen_.end &&
                       k.token_stride == stored_size(k.dtype, args_.head_size) &&
                       v.token_stride == stored_size(v.dtype, args_.value_size);
  return streams ? Ahead{address_of(k, next), address_of(v, next)} : Ahead{};
}

void AttentionBlock::merge(RowResults results, RowResults block) const {
  for (int64_t row = 0; row < rows(); ++row) {
    tiles_.merge(results.states[row], results.values + row * value_stride, block.states[row],
                 block.values + row * value_stride, value_stride);
  }
}

void* AttentionBlock::result_of(int64_t row) const {
  return args_.y.at(tile_.batch, head_of(row), token_of(row));
}

void AttentionBlock::store(RowResults results) const {
  for (int64_t row = 0; row < rows(); ++row) {
    const auto [largest, total] = results.states[row];
    const float sunk = args_.sinks ? std::exp(args_.sinks[head_of(row)] - largest) : 0;
    const float factor = total == 0 ? 0.0f : 1.0f / (total + sunk);
    float* values = results.values + row * value_stride;
    for (int64_t d = 0; d < value_stride; ++d) values[d] *= factor;
    tiles_.convert(values, DType::kFloat32, result_of(row), args_.y.dtype, args_.value_size);
  }
}

}  // namespace catlass::cpu
