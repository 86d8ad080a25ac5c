#include <cmath>

#include "cpu/block/attention_block.h"
#include "cpu/block/kv_cache.h"
#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

class FloatAttentionBlock final : public AttentionBlock {
 public:
  FloatAttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
      : AttentionBlock(args, tiles, max_tokens), key_stride_(round_up(args.head_size, kLanes)) {
    memory_ = carve(Part{queries_, max_tokens * group * key_stride_}, Part{keys_, kKeyBlock * key_stride_},
                    Part{values_, kKeyBlock * value_stride}, Part{scores_, kMostBandRows * kKeyBlock},
                    Part{weighted_, kMostBandRows * value_stride}, Part{mask_, kMostBandRows * kKeyBlock},
                    Part{gathered_, kLanes * key_stride_});
  }

 private:
  void load_queries() override { load_rows(tile_.tokens, queries_, key_stride_); }
  void load_block(int64_t block, Range keys) override;
  void attend_rows(int64_t block, Range wanted, RowResults results) override;
  // Of keys that are adjacent.
  Range slots_of(Range keys) const { return {slot_of(keys.begin), slot_of(keys.begin) + keys.size()}; }
  bool reads_once(int64_t first_key, Range keys) const;
  void copy_values(Range keys, float* out) const;
  void load_keys(int64_t first_key, Range keys, const char* ahead);
  void score(int64_t first_row, int height, Range keys);
  DenseProduct load_values(int64_t first_key, Range keys);
  const float* load_mask(int64_t row, int64_t first_key, Range keys, float* scratch) const;
  void weigh_values(DenseProduct values, const Range* seen, int height);

  const int64_t key_stride_;
  Buffer<char> memory_;
  float *queries_, *keys_, *values_, *scores_, *weighted_, *mask_, *gathered_;
  bool is_scored_ = false;  // loading the block has already filled scores_
  DenseProduct value_product_ = {};
};

void FloatAttentionBlock::load_keys(int64_t first_key, Range keys, const char* ahead) {
  const Heads& k = args_.k;
  const int64_t k_bytes = k.token_stride * size_of(k.dtype);
  const int64_t front = args_.head_size - args_.tail_size;
  const bool adjacent = sequence().adjacent({first_key + keys.begin, first_key + keys.end});
  const bool decoded =
      k.run_stride || (args_.tail_size && front % kLanes) || !is_float(k.dtype) || args_.rotary.turns_keys;
  for (int64_t first = keys.begin / kLanes * kLanes; first < keys.end; first += kLanes) {
    // Lanes outside the range repeat its nearest key; their scores are dropped.
    const auto key_in = [&](int lane) {
      return first_key + std::clamp(first + lane, keys.begin, keys.end - 1);
    };
    const void* rows[kLanes];
    float* out = keys_ + first * key_stride_;
    const auto transpose_stored = [&](const Heads& from, Range part) {
      const char* start = address_of(from, key_in(0));
      const int64_t bytes = from.token_stride * size_of(from.dtype);
      for (int j = 0; j < kLanes; ++j)
        rows[j] = adjacent ? start + (key_in(j) - key_in(0)) * bytes : address_of(from, key_in(j));
      tiles_.transpose_keys(rows, from.dtype, part.size(), out + part.begin * kLanes);
    };
    for (int j = 0; j < kLanes && adjacent && !k.run_stride && args_.v.token_stride > 2 * value_stride; ++j)
      prefetch(address_of(args_.v, key_in(j)), args_.value_size * size_of(args_.v.dtype));
    if (ahead) prefetch(ahead + first * k_bytes, kLanes * k_bytes);
    if (!decoded) {
      transpose_stored(k, {0, front});
      if (args_.tail_size) transpose_stored(args_.k_tail, {front, args_.head_size});
      continue;
    }
    const int64_t lowest = key_in(0);
    const int64_t count = key_in(kLanes - 1) + 1 - lowest;
    if (adjacent) {
      cpu::load_keys(args_, tile_.batch, tile_.kv_head, slots_of({lowest, lowest + count}), tiles_, gathered_,
                     key_stride_);
    }
    for (int64_t j = 0; !adjacent && j < count; ++j)
      load_key(args_, tile_.batch, tile_.kv_head, slot_of(lowest + j), tiles_, gathered_ + j * key_stride_);
    for (int j = 0; j < kLanes; ++j) rows[j] = gathered_ + (key_in(j) - lowest) * key_stride_;
    tiles_.transpose_keys(rows, DType::kFloat32, args_.head_size, out);
  }
}

// Whether one band of rows reads these keys straight through, so that a copy would gain nothing. In a tree,
// the block's tail is replaced for each branch, which takes a copy.
bool FloatAttentionBlock::reads_once(int64_t first_key, Range keys) const {
  return rows() <= tiles_.dense_rows && first_key + kKeyBlock <= sequence().shared_keys &&
         sequence().adjacent({first_key, first_key + keys.end});
}

void FloatAttentionBlock::score(int64_t first_row, int height, Range keys) {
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

void FloatAttentionBlock::copy_values(Range keys, float* out) const {
  const Heads& v = args_.v;
  if (value_stride == args_.value_size && sequence().adjacent(keys)) {
    const bool is_dense = is_float(v.dtype) && !v.run_stride && v.token_stride == value_stride;
    if (is_dense)
      return tiles_.convert(address_of(v, keys.begin), v.dtype, out, DType::kFloat32,
                            keys.size() * value_stride);
    return cpu::load_values(args_, tile_.batch, tile_.kv_head, slots_of(keys), tiles_, out, value_stride);
  }
  for (int64_t key = keys.begin; key < keys.end; ++key, out += value_stride) {
    load_value(args_, tile_.batch, tile_.kv_head, slot_of(key), tiles_, out);
    std::fill(out + args_.value_size, out + value_stride, 0.0f);
  }
}

// Describes the product with the block's values, starting at its key 0.
DenseProduct FloatAttentionBlock::load_values(int64_t first_key, Range keys) {
  DenseProduct product = {};
  product.lda = kKeyBlock;
  product.panels = static_cast<int>(value_stride / kLanes);
  product.ldc = value_stride;
  const bool is_matrix = value_stride == args_.value_size && is_float(args_.v.dtype) && !args_.v.run_stride;
  if (is_matrix && reads_once(first_key, keys)) {
    product.b = address_of(args_.v, first_key);
    product.b_type = args_.v.dtype;
    product.k_stride = args_.v.token_stride;
  } else {
    copy_values({first_key + keys.begin, first_key + keys.end}, values_ + keys.begin * value_stride);
    product.b = values_;
    product.b_type = DType::kFloat32;
    product.k_stride = value_stride;
  }
  product.panel_stride = kLanes;
  return product;
}

const float* FloatAttentionBlock::load_mask(int64_t row, int64_t first_key, Range keys,
                                            float* scratch) const {
  const Heads& mask = args_.mask;
  const void* stored = advance(mask.at(tile_.batch, head_of(row), token_of(row)), mask.dtype, first_key);
  if (mask.dtype == DType::kFloat32) return static_cast<const float*>(stored);
  if (mask.dtype == DType::kBool) {
    const uint8_t* keep = static_cast<const uint8_t*>(stored);
    for (int64_t key = keys.begin; key < keys.end; ++key) scratch[key] = keep[key] ? 0.0f : -INFINITY;
  } else {
    tiles_.convert(stored, mask.dtype, scratch, DType::kFloat32, keys.end);
  }
  return scratch;
}

// A row must not touch a value that it cannot see, even with weight 0: that value may be NaN. So the rows
// share only the keys that all of them see, and take the rest alone, keeping the order of the keys.
void FloatAttentionBlock::weigh_values(DenseProduct values, const Range* seen, int height) {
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

void FloatAttentionBlock::load_block(int64_t block, Range keys) {
  const Heads& k = args_.k;
  const int64_t first_key = block * kKeyBlock;
  // The next block is prefetched bit by bit within this one's loops, so that memory and arithmetic overlap.
  const Upcoming& ahead = next_;
  // fp16 keys that are read once are multiplied while they are transposed.
  is_scored_ = k.dtype == DType::kFloat16 && !k.run_stride && !args_.tail_size && !args_.rotary.turns_keys &&
               args_.head_size % (2 * kLanes) == 0 && keys.begin == 0 && reads_once(first_key, keys);
  if (is_scored_) {
    const char* stored = address_of(k, first_key);
    tiles_.half_scores({queries_, static_cast<int>(rows()), reinterpret_cast<const uint16_t*>(stored),
                        k.token_stride, keys.end, args_.head_size, scores_,
                        distance(stored, ahead.keys ? ahead.keys : address_of(args_.v, first_key))});
  } else {
    load_keys(first_key, keys, ahead.keys);
  }
  value_product_ = load_values(first_key, keys);
  if (ahead.values && value_product_.b != values_) {
    value_product_.prefetch = distance(value_product_.b, ahead.values);
  } else if (ahead.values) {
    prefetch(ahead.values, kKeyBlock * args_.v.token_stride * size_of(args_.v.dtype));
  }
}

void FloatAttentionBlock::attend_rows(int64_t block, Range wanted, RowResults results) {
  const int64_t first_key = block * kKeyBlock;
  const int tile_rows = std::min(tiles_.dense_rows, kMostBandRows);
  for (int64_t first_row = wanted.begin; first_row < wanted.end; first_row += tile_rows) {
    const int height = static_cast<int>(std::min<int64_t>(tile_rows, wanted.end - first_row));
    Range seen[kMostBandRows];
    Range any;
    for (int row = 0; row < height; ++row) {
      seen[row] = within(visible_.data()[first_row + row], block);
      any = hull(any, seen[row]);
    }
    if (any.empty()) continue;
    if (!is_scored_) score(first_row, height, any);
    const bool has_mask = args_.mask.dtype != DType::kNone;
    const float* biases[kMostBandRows];
    for (int row = 0; has_mask && row < height; ++row) {
      if (!seen[row].empty())
        biases[row] = load_mask(first_row + row, first_key, seen[row], mask_ + row * kKeyBlock);
    }
    SoftmaxState states[kMostBandRows];
    tiles_.softmax({scores_, height, seen, args_.softcap, has_mask ? biases : nullptr, states});
    weigh_values(value_product_, seen, height);
    tiles_.merge({height, value_stride, results.states + first_row, results.values + first_row * value_stride,
                  states, weighted_, seen});
  }
}

}  // namespace

std::unique_ptr<AttentionBlock> make_float_attention(const AttentionArgs& args, const Tiles& tiles,
                                                     int64_t max_tokens) {
  return std::make_unique<FloatAttentionBlock>(args, tiles, max_tokens);
}

}  // namespace catlass::cpu
