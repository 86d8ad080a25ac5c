#include "cpu/kernels/attention_schedules.h"

#include "cpu/block/attention_block.h"
#include "cpu/block/kv_cache.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Enough rows to make the transposition of a key block cheap beside the products.
constexpr int64_t kTileRows = 384;
// Multiply-adds that are worth a lane.
constexpr double kWorkForLane = 1 << 14;

class ResultStore {
 public:
  ResultStore(int64_t count, int64_t rows, int64_t value_stride)
      : state_stride_(round_up(rows, kCacheLine / sizeof(SoftmaxState))),
        floats_(rows * value_stride),
        states_(checked_product(count, state_stride_)),
        values_(checked_product(count, floats_)) {}

  RowResults operator[](int64_t index) const {
    return {states_.data() + index * state_stride_, values_.data() + index * floats_};
  }

 private:
  int64_t state_stride_;
  int64_t floats_;
  Buffer<SoftmaxState> states_;
  Buffer<float> values_;
};

using Workers = std::vector<std::unique_ptr<AttentionBlock>>;

Workers make_workers(const AttentionArgs& args, const Tiles& tiles, const Executor& executor,
                     int64_t max_tokens) {
  double pairs = 0;
  for (const Sequence& sequence : args.sequences) {
    for (const Range& keys : sequence.visible) pairs += static_cast<double>(keys.size());
  }
  const int lanes =
      lanes_for(executor, pairs * static_cast<double>(args.q_heads * args.head_size), kWorkForLane);
  Workers workers;
  workers.reserve(lanes);
  const auto make = args.rounds ? make_int8_attention : make_float_attention;
  for (int lane = 0; lane < lanes; ++lane) workers.push_back(make(args, tiles, max_tokens));
  return workers;
}

// Sequences may differ in their numbers of queries.
Range existing(const AttentionArgs& args, int64_t batch, Range tokens) {
  return {tokens.begin,
          std::clamp<int64_t>(std::ssize(args.sequences[batch].visible), tokens.begin, tokens.end)};
}

// Whether the lane that takes a head's last block may also store that head's new keys and values. It has
// prefetched those slots, and the step needs no pass before it. No other item may read them.
bool appends_to_last_block(const AttentionArgs& args) {
  if (!args.append || args.sequences.size() != 1 || args.queries > kSplitTokens) return false;
  const Append& append = *args.append;
  const Sequence& sequence = args.sequences[0];
  const bool is_in_place = append.past_k.data == args.k.data && append.past_v.data == args.v.data;
  if (!is_in_place || append.tokens != args.queries || !sequence.slots.empty() || sequence.first_slot != 0)
    return false;
  const Range written = blocks_of({sequence.append_slot, sequence.append_slot + append.tokens});
  return written.size() == 1 && written.end == blocks_of(keys_seen(args, {0, 0, {0, args.queries}})).end;
}

// One item for each head and block of keys.
class KeySplit {
 public:
  KeySplit(const AttentionArgs& args, Range tokens, const AttentionBlock& worker)
      : args_(args),
        heads_(args.sequences.size() * args.kv_heads),
        items_(list_items(tokens)),
        results_(std::ssize(items_), tokens.size() * worker.group, worker.value_stride) {}

  int64_t size() const { return std::ssize(items_); }

  // With `scratch`, a head's last item first appends to the cache.
  void run(int64_t index, AttentionBlock& worker, const Tiles& tiles, float* scratch) {
    const Item& item = items_[index];
    Head& head = *item.head;
    if (scratch && index + 1 == head.items.end)
      append_tokens(args_, head.tile.batch, head.tile.kv_head, head.tile.tokens, tiles, scratch);
    worker.select(head.tile);
    // If all earlier blocks are merged, this one goes straight into their result.
    const bool is_next = head.merged.load(std::memory_order_acquire) == index;
    const RowResults results = results_[is_next ? head.items.begin : index];
    if (!is_next || index == head.items.begin) worker.clear(results);
    worker.attend(item.block, results, upcoming(index + 1));
    if (is_next) head.merged.store(index + 1, std::memory_order_release);
    // Whichever lane ends a head's last block merges the rest, so there is no second parallel step.
    if (head.done.fetch_add(1, std::memory_order_acq_rel) + 1 < head.items.size()) return;
    const RowResults whole = results_[head.items.begin];
    for (int64_t other = head.merged.load(std::memory_order_relaxed); other < head.items.end; ++other)
      worker.merge(whole, results_[other]);
    worker.store(whole);
  }

 private:
  struct Head {
    QueryTile tile;
    Range keys;
    Range items;
    std::atomic<int64_t> merged;  // the items before this one are in the first item's result
    std::atomic<int64_t> done;
    char apart[kCacheLine];  // from the next head, which another lane may have
  };
  struct Item {
    Head* head;
    int64_t block;
  };

  std::vector<Item> list_items(Range tokens) {
    int64_t count = 0;
    for (int64_t index = 0; Head& head : heads_) {
      const int64_t batch = index / args_.kv_heads;
      head.tile = {batch, index++ % args_.kv_heads, existing(args_, batch, tokens)};
      head.keys = keys_seen(args_, head.tile);
      // A tile that sees nothing still needs one result, to store its zeros from.
      head.items = {count, count + std::max<int64_t>(blocks_of(head.keys).size(), 1)};
      head.merged.store(count, std::memory_order_relaxed);
      count = head.items.end;
    }
    std::vector<Item> items;
    items.reserve(count);
    for (Head& head : heads_) {
      for (int64_t i = 0; i < head.items.size(); ++i)
        items.push_back({&head, blocks_of(head.keys).begin + i});
    }
    return items;
  }

  Upcoming upcoming(int64_t index) const {
    if (index == size()) return {};
    const Item& item = items_[index];
    return locate(args_, item.head->tile, item.head->keys, item.block);
  }

  const AttentionArgs& args_;
  std::vector<Head> heads_;
  const std::vector<Item> items_;
  const ResultStore results_;
};

// For each item, its place among the items by falling size. They are dealt to the lanes' shares in turn, so
// that all lanes end with small ones.
std::vector<int64_t> deal_in_turn(int64_t items, int64_t lanes) {
  std::vector<int64_t> ranks(items);
  for (int64_t turn = 0, rank = 0; rank < items; ++turn) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const Range own = share(items, lanes, lane);
      if (turn < own.size()) ranks[own.begin + turn] = rank++;
    }
  }
  return ranks;
}

}  // namespace

void attend_by_queries(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  append_to_cache(args, tiles, executor);
  const int64_t heads = static_cast<int64_t>(args.sequences.size()) * args.kv_heads;
  const int64_t group = args.q_heads / args.kv_heads;
  // Smaller tiles where large ones would leave threads idle.
  const int64_t even_tokens = ceil_div(args.queries, ceil_div(4 * executor.threads(), heads));
  const int64_t tile_tokens = std::min(ceil_div(kTileRows, group), round_up(even_tokens, tiles.dense_rows));
  const int64_t pieces = ceil_div(args.queries, tile_tokens);
  Workers workers = make_workers(args, tiles, executor, tile_tokens);
  const ResultStore results(std::ssize(workers), tile_tokens * group, workers[0]->value_stride);
  const int64_t items = heads * pieces;
  const int lanes = static_cast<int>(std::min<int64_t>(std::ssize(workers), items));
  const std::vector<int64_t> ranks = deal_in_turn(items, pieces > 1 ? lanes : 1);
  const auto tile_of = [&](int64_t item) {
    // The last tokens see the most keys.
    const Range tokens = piece(args.queries, tile_tokens, pieces - 1 - ranks[item] / heads);
    const int64_t head = ranks[item] % heads;
    return QueryTile{head / args.kv_heads, head % args.kv_heads,
                     existing(args, head / args.kv_heads, tokens)};
  };
  const auto start_of = [&](int64_t item) {
    if (item == items) return Upcoming{};
    const QueryTile tile = tile_of(item);
    const Range keys = keys_seen(args, tile);
    return locate(args, tile, keys, blocks_of(keys).begin);
  };
  const auto attend = [&](int lane, int64_t item) {
    const QueryTile tile = tile_of(item);
    AttentionBlock& worker = *workers[lane];
    worker.select(tile);
    worker.clear(results[lane]);
    const Range keys = keys_seen(args, tile);
    const Range blocks = blocks_of(keys);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const bool is_last = block + 1 == blocks.end;
      worker.attend(block, results[lane], is_last ? start_of(item + 1) : locate(args, tile, keys, block + 1));
    }
    worker.store(results[lane]);
  };
  const auto weigh = [&](int64_t item) {
    const QueryTile tile = tile_of(item);
    return static_cast<double>(tile.tokens.size() * blocks_of(keys_seen(args, tile)).size());
  };
  for_each_item(executor, lanes, items, attend, nullptr, weigh);
}

void attend_by_keys(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const bool appends_late = appends_to_last_block(args);
  if (!appends_late) append_to_cache(args, tiles, executor);
  const Workers workers = make_workers(args, tiles, executor, std::min(args.queries, kSplitTokens));
  const int lanes = static_cast<int>(workers.size());
  const LaneBuffer<float> scratch(lanes, args.head_size);
  for (const Range tokens : Chunks{{0, args.queries}, kSplitTokens}) {
    KeySplit split(args, tokens, *workers[0]);
    for_each_item(executor, lanes, split.size(), [&](int lane, int64_t index) {
      split.run(index, *workers[lane], tiles, appends_late ? scratch[lane] : nullptr);
    });
  }
}

}  // namespace catlass::cpu
