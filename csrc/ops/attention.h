// Attention, with an optional step in front that rotates new keys and appends them to a cache.
#pragma once

#include <optional>
#include <vector>

#include "core/narrow.h"
#include "ops/kernel.h"

namespace catlass {

// The elements that a key or a value takes in a cache of this type, and the reverse.
inline int64_t stored_size(DType type, int64_t size) {
  return type == DType::kInt8 ? size + ceil_div(size, kCacheBlock) : size;
}
int64_t head_size_of(const Tensor& cache);

// Vectors indexed by batch, head and token. Strides count elements.
struct Heads {
  static constexpr int64_t kRun = 16;

  void* data = nullptr;
  DType dtype = DType::kNone;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  const int64_t* starts = nullptr;  // of each sequence, in place of the batch stride
  int64_t run_stride = 0;           // if set, a key or value comes in runs of 16, this far apart
  int64_t page_tokens = 0;          // if set, each page holds this many slots of every head
  int64_t page_stride = 0;
  // If set, a cache holds codes that these multiply: int8, or in uint8 two of 4 bits that stand for code - 8.
  const float* scales = nullptr;
  bool scales_by_channel = false;  // [heads, size], or else one for all

  // From a tensor [batch, heads, tokens, size].
  static Heads head_major(const Tensor& tensor);
  // From a tensor [batch, tokens, width], whose heads of `size` start at column `first`.
  static Heads token_major(const Tensor& tensor, int64_t size, int64_t first = 0);

  int64_t token_offset(int64_t token) const {
    return page_tokens ? token / page_tokens * page_stride + token % page_tokens * token_stride
                       : token * token_stride;
  }
  void* at(int64_t batch, int64_t head, int64_t token) const {
    return advance(
        data, dtype,
        (starts ? starts[batch] : batch * batch_stride) + head * head_stride + token_offset(token));
  }
};

// A sequence's keys are numbered from 0 with padding left out. Kernels cut their work by these numbers,
// so where the padding lies cannot change a result's bits. For the same reason, each query of a tree numbers
// only the keys on its own path: the cached ones, its ancestors' and its own.
struct Sequence {
  std::vector<int64_t> slots;  // the slot of each key in K and V; empty if key i is in slot first_slot + i
  int64_t first_slot = 0;
  std::vector<Range> visible;      // the keys that each query sees; a query that sees none gives zeros
  int64_t append_slot = 0;         // where the first new key goes; with pages, its number
  const int32_t* pages = nullptr;  // if set, the keys fill these pages in turn
  int64_t page_tokens = 0;
  const int64_t* parents = nullptr;  // in a tree, the query that each query follows, or -1
  int64_t shared_keys = INT64_MAX;   // so many keys are the same on all paths of the tree
  std::vector<bool> averages;        // if set, whether each query gives all its keys the same weight

  bool is_averaging(int64_t query) const { return !averages.empty() && averages[query]; }
  int64_t slot(int64_t key) const {
    if (pages) return pages[key / page_tokens] * page_tokens + key % page_tokens;
    return slots.empty() ? first_slot + key : slots[key];
  }
  int64_t new_slot(int64_t token) const { return pages ? slot(append_slot + token) : append_slot + token; }
  // The slot of a key on the path to `query`. Keys beyond the path's end repeat the query's key.
  int64_t slot(int64_t key, int64_t query) const {
    if (key < shared_keys) return slot(key);
    while (visible[query].end - 1 > key) query = parents[query];
    return new_slot(query);
  }
  // Whether these keys lie in one page, one after another, on every path.
  bool adjacent(Range keys) const {
    if (keys.end > shared_keys) return false;
    return pages ? keys.begin / page_tokens == (keys.end - 1) / page_tokens : slots.empty();
  }
};

// The last `window` of the first `count` keys, or all of them if `window` is 0.
inline Range last_keys(int64_t count, int64_t window) {
  return {window > 0 ? std::max<int64_t>(0, count - window) : 0, count};
}

// Turns `pairs` pairs of each query and new key: elements (i, i + pairs), or (2i, 2i + 1) if interleaved.
struct Rotary {
  int64_t pairs = 0;
  bool interleaved = false;
  bool turns_keys = false;  // K is not turned yet, and the key in each slot has the angles of that query
  std::vector<float> cos;   // [batch, queries, pairs]
  std::vector<float> sin;
  std::vector<int64_t> starts;  // if set, each sequence's first row of those, which then lie end to end
};

// K and V are first filled from the past, unless they are the same memory; then the new keys and
// values are stored from the sequence's append_slot on.
struct Append {
  Heads new_k, new_v;
  Heads past_k, past_v;
  int64_t tokens = 0;  // new ones; with a rotary embedding, as many as the queries
  int64_t past_slots = 0;
  int64_t slots = 0;    // of K and V; those that nothing fills become zeros
  bool ragged = false;  // each sequence has as many new tokens as queries, and `tokens` is the most
};

// How far the scores have come.
enum class ScoreStage { kScaled, kCapped, kMasked, kWeights };

// A request for the scores of all `keys`, which flash attention does not otherwise hold.
struct ScoreOutput {
  Heads to;
  int64_t keys;
  ScoreStage stage;
};

struct AttentionArgs {
  int64_t queries = 0;  // the most that a sequence has
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;
  Heads q, k, v, y;
  Heads q_tail, k_tail;  // optional: the last `tail_size` elements of each query and key, stored apart
  int64_t tail_size = 0;
  Heads mask;  // optional: for each query, a float to add or a bool to keep for each key
  std::vector<Sequence> sequences;
  float scale = 1;
  float softcap = 0;  // if positive, scores become softcap * tanh(score / softcap), before the mask
  // If set, the scale at position p grows by the factor 1 + growth * log(1 + p / growth_period), with p
  // rounded down.
  float growth = 0;
  int64_t growth_period = 1;
  const float* sinks = nullptr;  // for each query head, the score of one more key, whose value is zero
  // Rounds the queries and the softmax's weights to 8 bits. Needs a decoder's int8 cache, and no mask.
  bool rounds = false;
  // Lets a kernel round float keys and values to such a cache, for the sequences in which that saves time.
  bool may_round = false;
  const float* value_centres = nullptr;  // if set, [batch, kv_heads, value_size] to add to each value
  Rotary rotary;
  std::optional<Append> append;
  std::optional<ScoreOutput> scores;

  bool only_appends() const { return y.dtype == DType::kNone; }
  // Takes and checks the sizes of operands whose shapes are given as [batch, heads, tokens, size].
  void set_sizes(const Shape& q, const Shape& k, const Shape& v);
  // Checks the numbers of heads and their sizes.
  void check_heads() const;
  // Sets `scale`; 0 stands for 1 / sqrt(head_size).
  void set_scale(float asked);
  float scale_of(int64_t batch, int64_t token) const;
  // Takes a tensor [q_heads], if it is given. `floats` holds it if it is of another type.
  void set_sinks(const Tensor& tensor, std::vector<float>& floats);
  Cost cost() const;
  // Views a mask that broadcasts to [batch, q_heads, queries, keys], except along the keys.
  void set_mask(const Tensor& tensor, int64_t batch, int64_t keys);
  // Takes the keys that the mask hides at either end out of `visible`, and drops a mask that then does
  // nothing. Masks for padding, windows and causal attention all go that way.
  void trim_to_mask();
};

using AttentionKernel = Kernel<AttentionArgs>;

}  // namespace catlass
