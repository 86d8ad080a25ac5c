#include "ops/attention.h"

#include <cmath>

#include "core/floats.h"

namespace catlass {
namespace {

constexpr int64_t kMaxHeads = 1 << 16;
constexpr int64_t kMaxHeadSize = 1 << 16;
// Exporters hide a key with -infinity or with the lowest float. Either gets a weight of exactly 0.
constexpr float kHidden = -1e30f;

// The keys from the first to the last that are shown. `is_plain` turns false if the mask acts among them.
template <class Element>
Range shown_keys(const Element* mask, Range keys, bool& is_plain) {
  constexpr bool kIsBool = sizeof(Element) == 1;
  const auto hides = [&](int64_t key) { return kIsBool ? !mask[key] : mask[key] <= kHidden; };
  Range shown = keys;
  while (!shown.empty() && hides(shown.end - 1)) --shown.end;
  while (!shown.empty() && hides(shown.begin)) ++shown.begin;
  // Where all keys are hidden alike, they still share the softmax.
  if (shown.empty() && !kIsBool) shown = keys;
  int acts = 0;
  for (int64_t key = shown.begin; key < shown.end; ++key) acts |= kIsBool ? !mask[key] : mask[key] != 0;
  is_plain &= !acts;
  return shown;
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
  bool is_plain = true;
  for (int64_t batch = 0; batch < std::ssize(sequences); ++batch) {
    for (int64_t token = 0; Range& keys : sequences[batch].visible) {
      const void* row = mask.at(batch, 0, token++);
      keys = mask.dtype == DType::kBool ? shown_keys(static_cast<const uint8_t*>(row), keys, is_plain)
                                        : shown_keys(static_cast<const float*>(row), keys, is_plain);
    }
  }
  if (is_plain) mask = {};
}

}  // namespace catlass
