#include <cstring>

#include "cpu/block/attention_block.h"

namespace catlass::cpu {
namespace {

// Queries wait as floats for their rounding, so many tokens at a time.
constexpr int64_t kLoadedTokens = 48;

class Int8AttentionBlock final : public AttentionBlock {
 public:
  Int8AttentionBlock(const AttentionArgs& args, const Tiles& tiles, int64_t max_tokens)
      : AttentionBlock(args, tiles, max_tokens), stored_(stored_size(DType::kInt8, args.head_size)) {
    const int64_t width = round_up(args.head_size, kCacheLine);
    const int64_t groups = stored_ - args.head_size;
    packed_ = {.size = args.head_size, .width = width, .groups = groups};
    memory_ =
        carve(Part{packed_.keys, kKeyBlock * width}, Part{packed_.values, kKeyBlock * width},
              Part{packed_.key_scales, groups * kKeyBlock}, Part{packed_.value_scales, groups * kKeyBlock},
              Part{packed_.log_steps, kKeyBlock}, Part{packed_.inverse_steps, kKeyBlock},
              Part{offsets_, kKeyBlock}, Part{codes_, groups * kMostBandRows * kKeyBlock},
              Part{rotated_, std::min(max_tokens, kLoadedTokens) * group * width},
              Part{queries_, max_tokens * group * groups},
              Part{packed_.value_sums, kKeyBlock / kLanes * width}, Part{copies_, 2 * copy_bytes()});
  }

 private:
  // The tile reads whole vectors. If a head ends within one, that could pass the cache's end, so it gets a
  // copy.
  int64_t copy_bytes() const { return packed_.width == packed_.size ? 0 : kKeyBlock * stored_ + kCacheLine; }

  void load_queries() override {
    Int8Group* out = queries_;
    for (const Range tokens : Chunks{tile_.tokens, kLoadedTokens}) {
      load_rows(tokens, rotated_, packed_.width);
      for (int64_t row = 0; row < tokens.size() * group; ++row)
        tiles_.quantize(rotated_ + row * packed_.width, DType::kFloat32, args_.head_size, kCacheBlock, out++,
                        rows());
    }
  }

  // Sets the offsets of `keys` from the head's slot 0. Keys and values have the same strides.
  void find_slots(int64_t first_key, Range keys) {
    const int64_t shared_end = std::clamp(sequence().shared_keys - first_key, keys.begin, keys.end);
    const auto offset_of = [&](int64_t key) { return args_.k.token_offset(slot_of(first_key + key)); };
    int64_t key = keys.begin;
    if (key < shared_end && sequence().adjacent({first_key + key, first_key + shared_end})) {
      int64_t* const offsets = offsets_;
      for (int64_t offset = offset_of(key), stride = stored_; key < shared_end; ++key, offset += stride)
        offsets[key] = offset;
    }
    for (; key < keys.end; ++key) offsets_[key] = offset_of(key);
  }

  void load_block(int64_t block, Range keys) override {
    const Range whole = {keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
    StoredKeys stored = {static_cast<const uint8_t*>(args_.k.at(tile_.batch, tile_.kv_head, 0)),
                         static_cast<const uint8_t*>(args_.v.at(tile_.batch, tile_.kv_head, 0)), offsets_,
                         static_cast<int>(whole.begin), static_cast<int>(whole.end)};
    find_slots(block * kKeyBlock, keys);
    if (copy_bytes()) copy_slots(keys, stored);
    // The rest of the first and last vectors repeats the nearest key. No row sees those lanes.
    std::fill(offsets_ + whole.begin, offsets_ + keys.begin, offsets_[keys.begin]);
    std::fill(offsets_ + keys.end, offsets_ + whole.end, offsets_[keys.end - 1]);
    tiles_.pack_int8_block(stored, packed_, next_);
  }

  void copy_slots(Range keys, StoredKeys& stored) {
    uint8_t* const value_copies = copies_ + copy_bytes();
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      std::memcpy(copies_ + key * stored_, stored.keys + offsets_[key], stored_);
      std::memcpy(value_copies + key * stored_, stored.values + offsets_[key], stored_);
      offsets_[key] = key * stored_;
    }
    std::memset(copies_ + keys.end * stored_, 0, kCacheLine);
    std::memset(value_copies + keys.end * stored_, 0, kCacheLine);
    stored.keys = copies_;
    stored.values = value_copies;
  }

  void attend_rows(int64_t block, Range wanted, RowResults results) override {
    tiles_.int8_attention({.queries = queries_ + wanted.begin,
                           .group_stride = rows(),
                           .rows = wanted.size(),
                           .keys = packed_,
                           .visible = visible_.data() + wanted.begin,
                           .sees_all = within(seen_by_all_, block).size() == kKeyBlock,
                           .first_key = block * kKeyBlock,
                           .softcap = args_.softcap,
                           .codes = codes_,
                           .states = results.states + wanted.begin,
                           .values = results.values + wanted.begin * value_stride,
                           .value_stride = value_stride},
                          next_);
  }

  const int64_t stored_;
  Buffer<char> memory_;
  Int8Keys packed_;
  Int8Group* queries_;
  int64_t* offsets_;
  int8_t* codes_;
  float* rotated_;
  uint8_t* copies_;
};

}  // namespace

std::unique_ptr<AttentionBlock> make_int8_attention(const AttentionArgs& args, const Tiles& tiles,
                                                    int64_t max_tokens) {
  return std::make_unique<Int8AttentionBlock>(args, tiles, max_tokens);
}

}  // namespace catlass::cpu
