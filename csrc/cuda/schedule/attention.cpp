#include "cuda/schedule/attention.h"

namespace catlass::cuda {
namespace {

// In the time of one tile of keys: starting and ending a block, and merging.
constexpr int64_t kBlockCost = 2;
constexpr int64_t kMergeCost = 2;
constexpr int kMostWaves = 8;

int shape_for(const AttentionArgs& args) {
  const int last = std::size(kFlashShapes) - 1;
  if (args.head_size > kFlashShapes[last].depth)
    fail("a head has ", args.head_size, " elements, and the GPU's limit is ", kFlashShapes[last].depth);
  int shape = 0;
  while (kFlashShapes[shape].depth < args.head_size) ++shape;
  return shape;
}

// A sequence's last rows come first, since under a causal mask they take longest.
std::vector<WorkItem> whole_items(const AttentionArgs& args, int64_t tile_rows) {
  const int64_t group = args.q_heads / args.kv_heads;
  std::vector<WorkItem> items;
  for (int index = 0; index < std::ssize(args.sequences); ++index) {
    const std::vector<Range>& visible = args.sequences[index].visible;
    const int64_t rows = small(std::ssize(visible) * group, "rows of queries");
    for (int64_t tile = ceil_div(rows, tile_rows) - 1; tile >= 0; --tile) {
      const Range own = piece(rows, tile_rows, tile);
      Range any = {INT_MAX, 0}, all = {0, INT_MAX};
      for (int64_t token = own.begin / group; token * group < own.end; ++token) {
        const Range keys = visible[token];
        all = all.intersect(keys);
        if (!keys.empty()) any = {std::min(any.begin, keys.begin), std::max(any.end, keys.end)};
      }
      items.push_back({index, int(own.begin), int(std::min(any.begin, any.end)), int(any.end), int(all.begin),
                       int(all.end), -1, 1});
    }
  }
  return items;
}

// The most tiles of keys for one block, by a rough model of the time taken.
int64_t longest_piece(const std::vector<int64_t>& tiles, int64_t blocks_for_item, int multiprocessors) {
  const int64_t longest = std::ranges::max(tiles);
  if (std::ssize(tiles) * blocks_for_item >= int64_t{kMostWaves} / 2 * multiprocessors) return longest;
  const auto cost = [&](int64_t limit) {
    int64_t blocks = 0, work = 0, slowest = 0;
    for (const int64_t count : tiles) {
      const int64_t pieces = ceil_div(count, limit);
      blocks += pieces * blocks_for_item;
      work += (count + pieces * kBlockCost) * blocks_for_item;
      slowest = std::max(slowest, ceil_div(count, pieces) + kBlockCost);
    }
    const int64_t in_waves = ceil_div(blocks, multiprocessors) * work / blocks;
    return std::max(slowest, in_waves) + (limit < longest ? kMergeCost : 0);
  };
  int64_t best = longest, least = cost(longest);
  for (int64_t limit = longest, pieces = 1;
       limit > 1 && pieces * blocks_for_item < kMostWaves * multiprocessors;) {
    pieces += 1 + pieces / 16;
    limit = ceil_div(longest, pieces);
    if (const int64_t found = cost(limit); found < least) best = limit, least = found;
  }
  return best;
}

}  // namespace

Work plan_attention(const AttentionArgs& args, int multiprocessors) {
  Work work;
  work.shape = shape_for(args);
  const FlashShape shape = kFlashShapes[work.shape];
  work.slices = static_cast<int>(ceil_div(args.value_size, shape.width));
  work.partial_rows =
      static_cast<int>(std::min<int64_t>(shape.rows, args.queries * (args.q_heads / args.kv_heads)));
  const std::vector<WorkItem> whole = whole_items(args, shape.rows);
  if (whole.empty()) return work;
  std::vector<int64_t> tiles;
  for (const WorkItem& item : whole)
    tiles.push_back(std::max<int64_t>(1, ceil_div(item.end - item.begin, shape.keys)));
  const int64_t limit = longest_piece(tiles, args.kv_heads * work.slices, multiprocessors);
  for (size_t index = 0; index < whole.size(); ++index) {
    const int pieces = static_cast<int>(ceil_div(tiles[index], limit));
    for (int own = 0; own < pieces; ++own) {
      WorkItem& item = work.items.emplace_back(whole[index]);
      if (pieces == 1) break;
      const Range part = share(tiles[index], pieces, own);
      item.end = std::min(item.end, item.begin + int(part.end) * shape.keys);
      item.begin += int(part.begin) * shape.keys;
      item.partial = work.partials++;
      item.pieces = pieces;
      if (own == 0) work.merges.push_back(item);
    }
  }
  return work;
}

}  // namespace catlass::cuda
