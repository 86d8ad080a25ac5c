#include "cpu/block/attention_block.h"

#include <cfloat>
#include <cmath>
#include <utility>

#include "cpu/block/kv_cache.h"
#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

constexpr int kMaxTileRows = 8;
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

int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

}  // namespace

Range key_blocks(const AttentionArgs& args, const QueryTile& tile) {
  const Range keys = keys_seen(args, tile);
  return keys.empty() ? Range{} : Range{keys.begin / kKeyBlock, ceil_div(keys.end, kKeyBlock)};
}

AttentionBlock::AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
    : group(args.q_heads / args.kv_heads),
      value_stride(round_up(args.value_size, kLanes)),
      args_(args),
      tiles_(tiles),
      key_stride_(round_up(args.head_size, kLanes)) {
  const std::pair<float**, int64_t> stretches[] = {{&queries_, max_tokens * group * key_stride_},
                                                   {&keys_, kKeyBlock * key_stride_},
                                                   {&values_, kKeyBlock * value_stride},
                                                   {&scores_, kMaxTileRows * kKeyBlock},
                                                   {&weighted_, kMaxTileRows * value_stride},
                                                   {&mask_, kKeyBlock},
                                                   {&gathered_, kLanes * key_stride_}};
  int64_t total = 0;
  for (const auto& stretch : stretches) total += stretch.second;
  memory_ = Buffer<float>(total);
  float* next = memory_.data();
  for (const auto& [start, floats] : stretches) *start = std::exchange(next, next + floats);
}

void AttentionBlock::select(const QueryTile& tile) {
  queries_loaded_ &=
      tile.batch == tile_.batch && tile.kv_head == tile_.kv_head && tile.tokens.begin == tile_.tokens.begin;
  tile_ = tile;
}

void AttentionBlock::clear(RowResults results) const {
  std::fill_n(results.states, rows(), SoftmaxState{-FLT_MAX, 0});
  std::fill_n(results.values, rows() * value_stride, 0.0f);
}

Range AttentionBlock::visible(int64_t row, int64_t block) const {
  return within(args_.sequences[tile_.batch].visible[tile_.tokens.begin + row / group], block);
}

void AttentionBlock::load_queries() {
  for (int64_t row = 0; row < rows(); ++row) {
    if (const int64_t later = row + kRowsAhead; later < rows()) {
      const int64_t head = tile_.kv_head * group + later % group, token = tile_.tokens.begin + later / group;
      prefetch(args_.q.at(tile_.batch, head, token), args_.head_size * size_of(args_.q.dtype));
    }
    const float scale = args_.scale_of(tile_.batch, tile_.tokens.begin + row / group);
    float* query = queries_ + row * key_stride_;
    load_rotated(args_, args_.q, tile_.batch, tile_.kv_head * group + row % group,
                 tile_.tokens.begin + row / group, tiles_, query);
    for (int64_t d = 0; d < args_.head_size; ++d) query[d] *= scale;
  }
  queries_loaded_ = true;
}

const char* AttentionBlock::place(const Heads& heads, int64_t key) const {
  return static_cast<const char*>(
      heads.at(tile_.batch, tile_.kv_head, args_.sequences[tile_.batch].slot(key)));
}

// Only a cache that is paged or kept in place comes from memory; other keys and values were just written.
AttentionBlock::Ahead AttentionBlock::following(int64_t block) const {
  const Heads &k = args_.k, &v = args_.v;
  const int64_t next = (block + 1) * kKeyBlock;
  const bool is_cache =
      args_.sequences[tile_.batch].pages || (args_.append && args_.append->past_k.data == k.data);
  const bool streams = is_cache && next < keys_seen(args_, tile_).end &&
                       k.token_stride == stored_size(k.dtype, args_.head_size) &&
                       v.token_stride == stored_size(v.dtype, args_.value_size);
  return streams ? Ahead{place(k, next), place(v, next)} : Ahead{};
}

void AttentionBlock::load_keys(int64_t first_key, Range keys, const char* ahead) {
  const Sequence& sequence = args_.sequences[tile_.batch];
  const Heads& k = args_.k;
  const int64_t k_bytes = k.token_stride * size_of(k.dtype), front = args_.head_size - args_.tail_size;
  const bool adjacent = sequence.adjacent({first_key + keys.begin, first_key + keys.end});
  const bool decoded = k.run_stride || (args_.tail_size && front % kLanes) || !is_float(k.dtype);
  for (int64_t first = keys.begin / kLanes * kLanes; first < keys.end; first += kLanes) {
    // Lanes outside the range repeat its nearest key; their scores are dropped.
    const auto key_in = [&](int lane) {
      return first_key + std::clamp(first + lane, keys.begin, keys.end - 1);
    };
    const void* rows[kLanes];
    float* out = keys_ + first * key_stride_;
    const auto transpose_stored = [&](const Heads& from, Range part) {
      const char* start = place(from, key_in(0));
      const int64_t bytes = from.token_stride * size_of(from.dtype);
      for (int j = 0; j < kLanes; ++j)
        rows[j] = adjacent ? start + (key_in(j) - key_in(0)) * bytes : place(from, key_in(j));
      tiles_.transpose_keys(rows, from.dtype, part.size(), out + part.begin * kLanes);
    };
    for (int j = 0; j < kLanes && adjacent && !k.run_stride && args_.v.token_stride > 2 * value_stride; ++j)
      prefetch(place(args_.v, key_in(j)), args_.value_size * size_of(args_.v.dtype));
    if (ahead) prefetch(ahead + first * k_bytes, kLanes * k_bytes);
    if (!decoded) {
      transpose_stored(k, {0, front});
      if (args_.tail_size) transpose_stored(args_.k_tail, {front, args_.head_size});
      continue;
    }
    for (int j = 0; j < kLanes; ++j) {
      float* key = gathered_ + j * key_stride_;
      load_key(args_, tile_.batch, tile_.kv_head, sequence.slot(key_in(j)), tiles_, key);
      rows[j] = key;
    }
    tiles_.transpose_keys(rows, DType::kFloat32, args_.head_size, out);
  }
}

// A single tile reads each key once, so it can multiply them as it transposes them.
bool AttentionBlock::scores_directly(int64_t first_key, Range keys) const {
  const Heads& k = args_.k;
  return rows() <= tiles_.dense_rows && k.dtype == DType::kFloat16 && !k.run_stride && !args_.tail_size &&
         args_.head_size % (2 * kLanes) == 0 && keys.begin == 0 &&
         args_.sequences[tile_.batch].adjacent({first_key, first_key + keys.end});
}

void AttentionBlock::score(int64_t first_row, int height, Range keys) {
  const int64_t first = keys.begin / kLanes * kLanes;
  tiles_.dense_product({.a = queries_ + first_row * key_stride_,
                        .lda = key_stride_,
                        .rows = height,
                        .b = keys_ + first * key_stride_,
                        .b_type = DType::kFloat32,
                        .panel_stride = key_stride_ * kLanes,
                        .k_stride = kLanes,
                        .panels = static_cast<int>(ceil_div(keys.end - first, kLanes)),
                        .depth = args_.head_size,
                        .c = scores_ + first,
                        .ldc = kKeyBlock,
                        .accumulate = false,
                        .prefetch = 0});
}

// Describes the product with the block's values, starting at its key 0.
DenseProduct AttentionBlock::load_values(int64_t first_key, Range keys) {
  const Sequence& sequence = args_.sequences[tile_.batch];
  DenseProduct product = {};
  product.lda = kKeyBlock;
  product.panels = static_cast<int>(value_stride / kLanes);
  product.ldc = value_stride;
  const bool is_matrix = sequence.adjacent({first_key, first_key + keys.end}) &&
                         value_stride == args_.value_size && is_float(args_.v.dtype) && !args_.v.run_stride;
  // A single tile reads each value once, so a copy would gain nothing.
  if (rows() <= tiles_.dense_rows && is_matrix) {
    product.b = args_.v.at(tile_.batch, tile_.kv_head, sequence.slot(first_key));
    product.b_type = args_.v.dtype;
    product.k_stride = args_.v.token_stride;
  } else {
    const bool is_dense = is_matrix && args_.v.token_stride == value_stride;
    if (is_dense)
      tiles_.convert(place(args_.v, first_key + keys.begin), args_.v.dtype,
                     values_ + keys.begin * value_stride, DType::kFloat32, keys.size() * value_stride);
    for (int64_t key = keys.begin; !is_dense && key < keys.end; ++key) {
      float* value = values_ + key * value_stride;
      load_value(args_, tile_.batch, tile_.kv_head, sequence.slot(first_key + key), tiles_, value);
      std::fill(value + args_.value_size, value + value_stride, 0.0f);
    }
    product.b = values_;
    product.b_type = DType::kFloat32;
    product.k_stride = value_stride;
  }
  product.panel_stride = kLanes;
  return product;
}

const float* AttentionBlock::load_mask(int64_t row, int64_t first_key, Range keys) {
  const Heads& mask = args_.mask;
  if (mask.dtype == DType::kNone) return nullptr;
  const void* stored =
      advance(mask.at(tile_.batch, tile_.kv_head * group + row % group, tile_.tokens.begin + row / group),
              mask.dtype, first_key);
  if (mask.dtype == DType::kFloat32) return static_cast<const float*>(stored);
  if (mask.dtype == DType::kBool) {
    const uint8_t* keep = static_cast<const uint8_t*>(stored);
    for (int64_t key = keys.begin; key < keys.end; ++key) mask_[key] = keep[key] ? 0.0f : -INFINITY;
  } else {
    tiles_.convert(stored, mask.dtype, mask_, DType::kFloat32, keys.end);
  }
  return mask_;
}

// A row must not touch a value that it cannot see, even with weight 0: that value may be NaN. So the rows
// share only the keys that all of them see, and take the rest alone, keeping the order of the keys.
void AttentionBlock::weigh_values(DenseProduct values, const Range* seen, int height) {
  const void* first_value = values.b;
  const auto add = [&](int row, int count, Range keys, bool accumulate) {
    values.a = scores_ + row * kKeyBlock + keys.begin;
    values.rows = count;
    values.b = advance(first_value, values.b_type, keys.begin * values.k_stride);
    values.depth = keys.size();
    values.c = weighted_ + row * value_stride;
    values.accumulate = accumulate;
    tiles_.dense_product(values);
  };
  Range shared = seen[0];
  bool staggered = false;
  for (int row = 1; row < height; ++row) {
    shared = shared.intersect(seen[row]);
    staggered |= seen[row].begin != seen[0].begin;
  }
  if (shared.empty()) {
    for (int row = 0; row < height; ++row) {
      if (!seen[row].empty()) add(row, 1, seen[row], false);
    }
    return;
  }
  for (int row = 0; staggered && row < height; ++row) add(row, 1, {seen[row].begin, shared.begin}, false);
  add(0, height, shared, staggered);
  for (int row = 0; row < height; ++row) {
    if (seen[row].end > shared.end) add(row, 1, {shared.end, seen[row].end}, true);
  }
}

void AttentionBlock::attend(int64_t block, RowResults results) {
  const Range keys = within(keys_seen(args_, tile_), block);
  if (keys.empty()) return;
  const int64_t first_key = block * kKeyBlock;
  if (!queries_loaded_) load_queries();
  // The next block is fetched bit by bit within this one's loops, so that memory and arithmetic overlap.
  const Ahead ahead = following(block);
  const bool direct = scores_directly(first_key, keys);
  if (direct) {
    const char* own = place(args_.k, first_key);
    tiles_.half_scores({queries_, static_cast<int>(rows()), reinterpret_cast<const uint16_t*>(own),
                        args_.k.token_stride, keys.end, args_.head_size, scores_,
                        distance(own, ahead.keys ? ahead.keys : place(args_.v, first_key))});
  } else {
    load_keys(first_key, keys, ahead.keys);
  }
  DenseProduct values = load_values(first_key, keys);
  if (ahead.values && values.b != values_) {
    values.prefetch = distance(values.b, ahead.values);
  } else if (ahead.values) {
    prefetch(ahead.values, kKeyBlock * args_.v.token_stride * size_of(args_.v.dtype));
  }

  const int tile_rows = std::min(tiles_.dense_rows, kMaxTileRows);
  const bool is_last = rows() > tile_rows && block + 1 == key_blocks(args_, tile_).end;
  for (int64_t first_row = 0; first_row < rows(); first_row += tile_rows) {
    const int height = static_cast<int>(std::min<int64_t>(tile_rows, rows() - first_row));
    Range seen[kMaxTileRows], any;
    for (int row = 0; row < height; ++row) any = hull(any, seen[row] = visible(first_row + row, block));
    if (any.empty()) continue;

    for (int64_t row = first_row; is_last && row < first_row + height; ++row)
      prefetch(result_of(row), args_.value_size * size_of(args_.y.dtype));
    if (!direct) score(first_row, height, any);
    SoftmaxState states[kMaxTileRows];
    for (int row = 0; row < height; ++row) {
      if (seen[row].empty()) continue;
      states[row] = tiles_.softmax({scores_ + row * kKeyBlock, static_cast<int>(seen[row].begin),
                                    static_cast<int>(seen[row].end), args_.softcap,
                                    load_mask(first_row + row, first_key, seen[row])});
    }
    weigh_values(values, seen, height);
    for (int row = 0; row < height; ++row) {
      if (seen[row].empty()) continue;
      tiles_.merge(results.states[first_row + row], results.values + (first_row + row) * value_stride,
                   states[row], weighted_ + row * value_stride, value_stride);
    }
  }
}

void AttentionBlock::merge(RowResults results, RowResults block) const {
  for (int64_t row = 0; row < rows(); ++row) {
    tiles_.merge(results.states[row], results.values + row * value_stride, block.states[row],
                 block.values + row * value_stride, value_stride);
  }
}

void* AttentionBlock::result_of(int64_t row) const {
  return args_.y.at(tile_.batch, tile_.kv_head * group + row % group, tile_.tokens.begin + row / group);
}

void AttentionBlock::store(RowResults results) const {
  for (int64_t row = 0; row < rows(); ++row) {
    const auto [largest, total] = results.states[row];
    const float sunk = args_.sinks ? std::exp(args_.sinks[tile_.kv_head * group + row % group] - largest) : 0;
    const float factor = total == 0 ? 0.0f : 1.0f / (total + sunk);
    float* values = results.values + row * value_stride;
    for (int64_t d = 0; d < value_stride; ++d) values[d] *= factor;
    tiles_.convert(values, DType::kFloat32, result_of(row), args_.y.dtype, args_.value_size);
  }
}

}  // namespace catlass::cpu
