// Index arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/error.h"

namespace catlass {

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return count / unit + (count % unit != 0); }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) fail("a size of ", a, " x ", b, " does not fit in 64 bits");
  return product;
}

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range intersect(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Piece `index` of [0, count) cut into pieces of `size`; the last may be short.
inline Range piece(int64_t count, int64_t size, int64_t index) {
  return {index * size, std::min(count, (index + 1) * size)};
}

// For a range-based `for` over the consecutive pieces of a range; the last may be short.
struct Chunks {
  Range rest;
  int64_t size;

  Chunks begin() const { return *this; }
  std::nullptr_t end() const { return nullptr; }
  bool operator!=(std::nullptr_t) const { return !rest.empty(); }
  Range operator*() const { return {rest.begin, std::min(rest.end, rest.begin + size)}; }
  void operator++() { rest.begin += size; }
};

// Share `index` of [0, count) dealt evenly into `shares`.
inline Range share(int64_t count, int64_t shares, int64_t index) {
  return {count * index / shares, count * (index + 1) / shares};
}

}  // namespace catlass
