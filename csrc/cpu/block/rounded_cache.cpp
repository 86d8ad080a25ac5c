#include "cpu/block/rounded_cache.h"

#include "cpu/block/attention_block.h"
#include "cpu/block/kv_cache.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// With fewer queries, or fewer keys for each, rounding takes longer than integer products save.
constexpr int64_t kFewestTokens = 96;

bool gains(const Sequence& sequence) {
  if (std::ssize(sequence.visible) < kFewestTokens || sequence.pages || !sequence.slots.empty()) return false;
  for (int64_t query = 0; const Range& keys : sequence.visible) {
    if (!sequence.is_averaging(query++) && keys.size() >= kFewestTokens) return true;
  }
  return false;
}

struct UsedKeys {
  explicit UsedKeys(const Sequence& sequence) {
    for (int64_t query = 0; const Range& keys : sequence.visible) {
      all = hull(all, keys);
      if (!sequence.is_averaging(query++)) real = hull(real, keys);
    }
  }

  Range all;
  Range real;  // without padding
};

}  // namespace

bool RoundedCache::pays(const AttentionArgs& args) {
  const bool is_possible = args.mask.dtype == DType::kNone && args.head_size == args.value_size &&
                           !args.tail_size && !args.sinks && args.softcap == 0 && !args.scores &&
                           !args.only_appends();
  return args.may_round && is_possible && std::ranges::any_of(args.sequences, gains);
}

RoundedCache::RoundedCache(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  append_to_cache(args, tiles, executor);
  parts.assign(std::ranges::all_of(args.sequences, gains) ? 1 : 2, args);
  const int64_t stored = stored_size(DType::kInt8, args.head_size);
  int64_t head_stride = 0;
  for (size_t batch = 0; batch < args.sequences.size(); ++batch) {
    if (parts.size() == 2) parts[gains(args.sequences[batch]) ? 1 : 0].sequences[batch].visible.clear();
    Sequence& sequence = parts[0].sequences[batch];
    sequence.first_slot = 0;
    starts_.push_back(head_stride);
    head_stride += UsedKeys(sequence).all.end * stored;
  }
  for (AttentionArgs& part : parts) part.append.reset();

  const int64_t bytes = checked_product(args.kv_heads, head_stride);
  codes_ = Buffer<int8_t>(2 * bytes);
  value_centres_ = Buffer<float>(std::ssize(args.sequences) * args.kv_heads * args.value_size);
  AttentionArgs& rounded = parts[0];
  rounded.k = {codes_.data(), DType::kInt8, 0, head_stride, stored, starts_.data()};
  rounded.v = {codes_.data() + bytes, DType::kInt8, 0, head_stride, stored, starts_.data()};
  rounded.rotary.turns_keys = false;
  rounded.value_centres = value_centres_.data();
  rounded.rounds = true;
  fill(args, tiles, executor);
}

void RoundedCache::fill(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const AttentionArgs& rounded = parts[0];
  const std::vector<UsedKeys> used(rounded.sequences.begin(), rounded.sequences.end());
  int64_t most_keys = 0;
  for (const UsedKeys& keys : used) most_keys = std::max(most_keys, keys.all.size());
  const int64_t size = args.head_size;
  const int64_t stride = round_up(size, kLanes);
  const int64_t heads = std::ssize(used) * args.kv_heads;
  const int lanes = lanes_for_elements(executor, 2 * heads * most_keys * size);
  const LaneBuffer<float> scratch(lanes, (most_keys + 1) * stride);
  for_each_item(executor, lanes, 2 * heads, [&](int lane, int64_t item) {
    const bool is_values = item % 2 == 1;
    const int64_t batch = item / 2 / args.kv_heads;
    const int64_t head = item / 2 % args.kv_heads;
    const auto [keys, real] = used[batch];
    if (keys.empty()) return;
    float* mean = scratch[lane];
    float* rows = mean + stride;
    const int64_t first_slot = args.sequences[batch].first_slot;
    const Range slots = {first_slot + keys.begin, first_slot + keys.end};
    (is_values ? load_values : load_keys)(args, batch, head, slots, tiles, rows, stride);
    const Heads& to = is_values ? rounded.v : rounded.k;
    tiles.narrow_centred({.rows = rows,
                          .stride = stride,
                          .count = keys.size(),
                          .size = size,
                          .averaged = {real.begin - keys.begin, real.end - keys.begin},
                          .mean = mean,
                          .stored = static_cast<int8_t*>(to.at(batch, head, keys.begin)),
                          .stored_stride = to.token_stride});
    if (is_values) std::copy_n(mean, size, value_centres_.data() + item / 2 * size);
  });
}

}  // namespace catlass::cpu
