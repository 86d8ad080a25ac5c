#include "ops/attention.h"

#include <cmath>
#include <cstring>

#include "core/floats.h"

namespace catlass {
namespace {

constexpr int64_t kMaxHeads = 1 << 16;
constexpr int64_t kMaxHeadSize = 1 << 16;
// Exporters hide a key with -infinity or the lowest float. Adding anything this low leaves nothing of a
// score.
constexpr float kSwallows = -1e30f;
// Older exporters use this number. It hides a key unless scores differ by thousands, which 8 bits cannot
// hold.
constexpr float kHidesFromRounded = -10000;
// A mask is searched in runs of so many keys, which the compiler can vectorize.
constexpr int64_t kRun = 16;

bool hides(uint8_t shows, float) { return !shows; }
bool hides(float added, float hidden) { return added <= hidden; }
bool acts(uint8_t shows) { return !shows; }
bool acts(float added) { return added != 0; }

template <class Element, class Test>
bool holds_for_all(const Element* row, Range keys, Test test) {
  int fails = 0;
  for (int64_t key = keys.begin; key < keys.end; ++key) fails |= !test(row[key]);
  return !fails;
}

// What one row of a mask does to a query.
struct MaskRow {
  Range shown;            // from the first key that is shown to the last
  bool is_plain = true;   // the mask does nothing among those
  bool averages = false;  // but for giving all of them the same weight
};

// A float mask that hides all keys still lets them share the softmax.
MaskRow read_hidden_row(const float* row, Range keys) {
  const float first = row[keys.begin];
  const bool is_even = holds_for_all(row, keys, [=](float added) { return added == first; });
  if (is_even && first == -INFINITY) return {{keys.begin, keys.begin}};
  const bool averages = is_even && first <= kSwallows;
  return {keys, averages, averages};
}

template <class Element>
MaskRow read_row(const Element* row, Range keys, float hidden) {
  const auto hides_all = [=](int64_t first, int64_t count) {
    return holds_for_all(row + first, {0, count}, [=](Element element) { return hides(element, hidden); });
  };
  Range shown = keys;
  while (shown.size() >= kRun && hides_all(shown.end - kRun, kRun)) shown.end -= kRun;
  while (!shown.empty() && hides(row[shown.end - 1], hidden)) --shown.end;
  while (shown.size() >= kRun && hides_all(shown.begin, kRun)) shown.begin += kRun;
  while (!shown.empty() && hides(row[shown.begin], hidden)) ++shown.begin;
  const bool is_plain = holds_for_all(row, shown, [](Element element) { return !acts(element); });
  if constexpr (std::is_same_v<Element, float>) {
    if (shown.empty() && !keys.empty()) return read_hidden_row(row, keys);
    // The keys at either end may be hardly lower than those between them.
    if (!is_plain && hidden != kSwallows) return {read_row(row, keys, kSwallows).shown, false};
  }
  return {shown, is_plain};
}

// Returns whether the mask is plain for all the sequence's queries.
template <class Element>
bool trim_sequence(const Element* row, int64_t row_stride, float hidden, Sequence& sequence) {
  bool is_plain = true;
  MaskRow read;
  Range read_keys = {-1, -1};
  for (size_t query = 0; query < sequence.visible.size(); ++query, row += row_stride) {
    Range& keys = sequence.visible[query];
    // A mask for padding has the same row for every query.
    const bool repeats = keys.begin == read_keys.begin && keys.end == read_keys.end && !keys.empty() &&
                         (row_stride == 0 || std::memcmp(row + keys.begin, row - row_stride + keys.begin,
                                                         keys.size() * sizeof(Element)) == 0);
    if (!repeats) read = read_row(row, keys, hidden);
    read_keys = keys;
    keys = read.shown;
    is_plain &= read.is_plain;
    if (!read.averages) continue;
    sequence.averages.resize(sequence.visible.size());
    sequence.averages[query] = true;
  }
  return is_plain;
}

}  // namespace

int64_t head_size_of(const Tensor& cache) {
  const int64_t stored = cache.shape[-1];
  const int64_t size = cache.dtype == DType::kInt8 ? stored - ceil_div(stored, kCacheBlock + 1) : stored;
  if (stored_size(cache.dtype, size) != stored)
    fail("an int8 cache has shape ", cache.shape, ", but needs a last axis of D + ceil(D / 32)");
  return size;
}

Heads Heads::head_major(const Tensor& tensor) {
  const Shape& shape = tensor.shape;
  return {const_cast<void*>(tensor.data), tensor.dtype, shape.count(1, 4), shape.count(2, 4), shape[3]};
}

Heads Heads::token_major(const Tensor& tensor, int64_t size, int64_t first) {
  return {const_cast<void*>(advance(tensor.data, tensor.dtype, first)), tensor.dtype,
          tensor.shape.count(1, 3), size, tensor.shape[2]};
}

void AttentionArgs::set_sizes(const Shape& q, const Shape& k, const Shape& v) {
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || k[0] != q[0] || k[3] != q[3] ||
      v != k.with(3, v[3])) {
    fail("the queries, keys and values are ", q, ", ", k, " and ", v,
         ", but need to be [B, Hq, S, D], [B, Hkv, T, D] and [B, Hkv, T, Dv]");
  }
  queries = q[2];
  q_heads = q[1];
  kv_heads = k[1];
  head_size = q[3];
  value_size = v[3];
  check_heads();
}

void AttentionArgs::check_heads() const {
  if (kv_heads < 1 || q_heads < 1 || q_heads > kMaxHeads || q_heads % kv_heads != 0) {
    fail("there are ", q_heads, " query heads and ", kv_heads,
         " key heads, but the first must be a positive multiple of the second, at most ", kMaxHeads);
  }
  if (std::min(head_size, value_size) < 1 || std::max(head_size, value_size) > kMaxHeadSize) {
    fail("keys have ", head_size, " elements and values ", value_size, ", but each needs 1 to ",
         kMaxHeadSize);
  }
  if (2 * rotary.pairs > head_size) {
    fail("the rotary embedding turns ", 2 * rotary.pairs, " elements, but a head has only ", head_size);
  }
  if (!(softcap >= 0)) fail("softcap is ", softcap, ", but must not be negative");
}

void AttentionArgs::set_scale(float asked) {
  scale = asked != 0 ? asked : 1 / std::sqrt(static_cast<float>(head_size));
}

float AttentionArgs::scale_of(int64_t batch, int64_t token) const {
  if (sequences[batch].is_averaging(token)) return 0;
  if (growth == 0) return scale;
  const int64_t periods = std::max<int64_t>(sequences[batch].visible[token].end - 1, 0) / growth_period;
  return scale * (1 + growth * std::log1p(static_cast<float>(periods)));
}

void AttentionArgs::set_sinks(const Tensor& tensor, std::vector<float>& floats) {
  if (!tensor) return;
  if (tensor.shape != Shape{q_heads})
    fail("the sinks have shape ", tensor.shape, ", but need [", q_heads, "]");
  sinks = as_floats(tensor, floats);
}

Cost AttentionArgs::cost() const {
  Cost cost;
  for (const Sequence& sequence : sequences) {
    int64_t most = 0;
    for (const Range& keys : sequence.visible) {
      cost.operations += 2 * keys.size() * q_heads * (head_size + value_size);
      most = std::max(most, keys.size());
    }
    cost.bytes += most * kv_heads * (head_size + value_size) * static_cast<int64_t>(size_of(k.dtype));
  }
  return cost;
}

void AttentionArgs::set_mask(const Tensor& tensor, int64_t batch, int64_t keys) {
  const Shape full = {batch, q_heads, queries, keys};
  const Shape& shape = tensor.shape;
  bool fits = shape.rank() >= 1 && shape.rank() <= 4 && shape[-1] == keys;
  int64_t strides[4] = {};
  for (int axis = -2; fits && axis >= -shape.rank(); --axis) {
    fits = shape[axis] == 1 || shape[axis] == full[axis];
    if (shape[axis] != 1) strides[4 + axis] = shape.count(shape.rank() + axis + 1, shape.rank());
  }
  if (!fits) fail("the mask has shape ", shape, ", but must broadcast to ", full, " and cover every key");
  mask = {const_cast<void*>(tensor.data), tensor.dtype, strides[0], strides[1], strides[2]};
}

void AttentionArgs::trim_to_mask() {
  if (mask.head_stride != 0 || (mask.dtype != DType::kBool && mask.dtype != DType::kFloat32)) return;
  const float hidden = may_round ? kHidesFromRounded : kSwallows;
  bool is_plain = true;
  for (int64_t batch = 0; batch < std::ssize(sequences); ++batch) {
    const void* rows = mask.at(batch, 0, 0);
    is_plain &=
        mask.dtype == DType::kBool
            ? trim_sequence(static_cast<const uint8_t*>(rows), mask.token_stride, hidden, sequences[batch])
            : trim_sequence(static_cast<const float*>(rows), mask.token_stride, hidden, sequences[batch]);
  }
  if (is_plain) mask = {};
}

}  // namespace catlass
