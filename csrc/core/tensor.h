// A view of someone else's dense, row-major tensor.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>

#include "core/dtype.h"
#include "core/range.h"

namespace catlass {

// Sizes held inline, so that a run allocates nothing for them. Before a run, -1 is an unknown size.
class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes) {
    for (int64_t size : sizes) append(size);
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  // A negative axis counts from the end.
  int64_t operator[](int axis) const { return sizes_[axis < 0 ? axis + rank_ : axis]; }
  bool operator==(const Shape& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  void append(int64_t size) {
    if (rank_ == kMaxRank) fail("a tensor has more than ", kMaxRank, " axes, which is the limit");
    sizes_[rank_++] = size;
  }

  Shape with(int axis, int64_t size) const {
    Shape changed = *this;
    changed.sizes_[axis < 0 ? axis + rank_ : axis] = size;
    return changed;
  }

  // The product of the sizes on axes [first, last).
  int64_t count(int first, int last) const {
    int64_t product = 1;
    for (int axis = first; axis < last; ++axis) product = checked_product(product, sizes_[axis]);
    return product;
  }
  int64_t count() const { return count(0, rank_); }
  // The product of all sizes but the last.
  int64_t rows() const { return count(0, rank_ - 1); }

 private:
  int rank_ = 0;
  int64_t sizes_[kMaxRank] = {};
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << '[' << join(shape) << ']';
}

struct Tensor {
  DType dtype = DType::kNone;  // kNone: an optional input that was left out
  Shape shape;
  const void* data = nullptr;

  explicit operator bool() const { return dtype != DType::kNone; }
};

// Fails unless the tensor has this shape, or is left out.
inline void require_shape(const char* name, const Tensor& tensor, const Shape& shape) {
  if (tensor && tensor.shape != shape) fail(name, " has shape ", tensor.shape, ", but needs ", shape);
}

inline const void* advance(const void* data, DType type, int64_t elements) {
  return static_cast<const char*>(data) + elements * static_cast<int64_t>(size_of(type));
}

inline void* advance(void* data, DType type, int64_t elements) {
  return static_cast<char*>(data) + elements * static_cast<int64_t>(size_of(type));
}

}  // namespace catlass
