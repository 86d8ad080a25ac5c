// Schedules for attention. Both carry out args.append, and give the same bits.
#pragma once

#include "cpu/tile/tiles.h"
#include "ops/attention.h"

namespace catlass::cpu {

// Splitting by keys holds one result for each row and block, so it takes this many tokens at a time.
constexpr int64_t kSplitTokens = 16;

// Each lane takes tiles of queries and walks all their keys. Scratch does not grow with the context.
void attend_by_queries(const AttentionArgs& args, const Tiles& tiles, const Executor& executor);

// Lanes take blocks of keys, and the blocks are merged afterwards. Keeps every thread busy on a few queries.
void attend_by_keys(const AttentionArgs& args, const Tiles& tiles, const Executor& executor);

}  // namespace catlass::cpu
