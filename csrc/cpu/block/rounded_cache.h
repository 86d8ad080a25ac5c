// Gives attention on float keys and values an int8 cache, so that it can use integer products.
#pragma once

#include "core/buffer.h"
#include "cpu/tile/tiles.h"
#include "ops/attention.h"

namespace catlass::cpu {

// Each head's keys and values are centred first, which spends no code on what they have in common. A softmax
// is blind to the keys' mean, and the values' mean is added back to the results.
class RoundedCache {
 public:
  // Whether any sequence is long enough to gain.
  static bool pays(const AttentionArgs& args);

  // Carries out args.append first.
  RoundedCache(const AttentionArgs& args, const Tiles& tiles, const Executor& executor);

  // The work in two parts: the sequences that gain, on this cache, and the rest, if there are any. A
  // sequence's own length decides, so that its bits do not depend on the others.
  std::vector<AttentionArgs> parts;

 private:
  void fill(const AttentionArgs& args, const Tiles& tiles, const Executor& executor);

  std::vector<int64_t> starts_;
  Buffer<int8_t> codes_;
  Buffer<float> value_centres_;
};

}  // namespace catlass::cpu
