#include "cpu/kernels/attention_schedules.h"

#include "cpu/block/attention_block.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Enough rows to make the transposition of a key block cheap beside the products.
constexpr int64_t kTileRows = 192;
// Splitting by keys holds one result for each row and block, so it takes this many tokens at a time.
constexpr int64_t kSplitTokens = 16;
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

void split_keys(const AttentionArgs& args, Range tokens, Workers& workers, const Executor& executor) {
  const int64_t heads = static_cast<int64_t>(args.sequences.size()) * args.kv_heads;
  const auto tile = [&](int64_t head) {
    return QueryTile{head / args.kv_heads, head % args.kv_heads,
                     existing(args, head / args.kv_heads, tokens)};
  };
  struct Item {
    int64_t head, block;
  };
  std::vector<Item> items;
  std::vector<int64_t> first_item = {0};
  for (int64_t head = 0; head < heads; ++head) {
    // A tile that sees nothing still needs one result, to store its zeros from.
    const Range blocks = key_blocks(args, tile(head));
    for (int64_t block = blocks.begin; block < std::max(blocks.end, blocks.begin + 1); ++block) {
      items.push_back({head, block});
    }
    first_item.push_back(std::ssize(items));
  }

  const int64_t rows = tokens.size() * workers[0]->group;
  const ResultStore results(std::ssize(items), rows, workers[0]->value_stride);
  // Whichever lane ends a head's last block merges that head, so there is no second parallel step.
  std::vector<std::atomic<int64_t>> done(heads);
  for_each_item(executor, static_cast<int>(workers.size()), std::ssize(items), [&](int lane, int64_t index) {
    const auto [head, block] = items[index];
    AttentionBlock& worker = *workers[lane];
    worker.select(tile(head));
    worker.clear(results[index]);
    worker.attend(block, results[index]);
    const Range own = {first_item[head], first_item[head + 1]};
    if (done[head].fetch_add(1, std::memory_order_acq_rel) + 1 < own.size()) return;
    for (int64_t other = own.begin + 1; other < own.end; ++other)
      worker.merge(results[own.begin], results[other]);
    worker.store(results[own.begin]);
  });
}

}  // namespace

void attend_by_queries(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t heads = static_cast<int64_t>(args.sequences.size()) * args.kv_heads;
  const int64_t group = args.q_heads / args.kv_heads;
  // Smaller tiles where large ones would leave threads idle.
  const int64_t even_tokens = ceil_div(args.queries, ceil_div(4 * executor.threads(), heads));
  const int64_t tile_tokens = std::min(ceil_div(kTileRows, group), round_up(even_tokens, tiles.dense_rows));
  const int64_t pieces = ceil_div(args.queries, tile_tokens);
  Workers workers = make_workers(args, tiles, executor, tile_tokens);
  const ResultStore results(std::ssize(workers), tile_tokens * group, workers[0]->value_stride);
  const auto tile_of = [&](int64_t item) {
    // The last tokens see the most keys; taking them first leaves small items for the end. But where a lane
    // gets only a few items of one head, large and small ones take turns, so that the lanes end together.
    const int64_t batch = item / pieces / args.kv_heads, turn = item % pieces;
    const int64_t index = std::ssize(workers) <= heads ? pieces - 1 - turn
                          : turn % 2                   ? turn / 2
                                                       : pieces - 1 - turn / 2;
    return QueryTile{batch, item / pieces % args.kv_heads,
                     existing(args, batch, piece(args.queries, tile_tokens, index))};
  };
  const auto attend = [&](int lane, int64_t item) {
    const QueryTile tile = tile_of(item);
    AttentionBlock& worker = *workers[lane];
    worker.select(tile);
    worker.clear(results[lane]);
    const Range blocks = key_blocks(args, tile);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) worker.attend(block, results[lane]);
    worker.store(results[lane]);
  };
  const auto weigh = [&](int64_t item) {
    const QueryTile tile = tile_of(item);
    return static_cast<double>(tile.tokens.size() * key_blocks(args, tile).size());
  };
  for_each_item(executor, static_cast<int>(workers.size()), heads * pieces, attend, nullptr, weigh);
}

void attend_by_keys(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  Workers workers = make_workers(args, tiles, executor, std::min(args.queries, kSplitTokens));
  for (int64_t index = 0; index * kSplitTokens < args.queries; ++index) {
    split_keys(args, piece(args.queries, kSplitTokens, index), workers, executor);
  }
}

}  // namespace catlass::cpu
