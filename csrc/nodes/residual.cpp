#include "nodes/residual.h"

#include "core/buffer.h"
#include "core/scalar.h"

namespace catlass {
namespace {

// The size of an axis that is counted from the end, with missing ones as 1.
int64_t size_at(const Shape& shape, int axis) { return -axis > shape.rank() ? 1 : shape[axis]; }

Shape broadcast(const Shape& a, const Shape& b) {
  Shape both;
  for (int axis = -std::max(a.rank(), b.rank()); axis < 0; ++axis) {
    const int64_t left = size_at(a, axis);
    const int64_t right = size_at(b, axis);
    if (left != right && left != 1 && right != 1)
      fail("the residual has shape ", b, ", which cannot be added to a result of shape ", a);
    both.append(left == 1 ? right : left);
  }
  return both;
}

// The row of `part` that broadcasting repeats as row number `row` of `whole`.
int64_t source_row(const Shape& part, const Shape& whole, int64_t row) {
  int64_t source = 0;
  int64_t stride = 1;
  for (int axis = -2; -axis <= part.rank(); --axis) {
    source += row % whole[axis] % part[axis] * stride;
    stride *= part[axis];
    row /= whole[axis];
  }
  return source;
}

void add_broadcast(const Tensor& a, const Tensor& b, const Shape& shape, void* y) {
  const int64_t width = shape[-1];
  const int64_t a_width = size_at(a.shape, -1);
  const int64_t b_width = size_at(b.shape, -1);
  for (int64_t row = 0; row * width < shape.count(); ++row) {
    const void* left = advance(a.data, a.dtype, source_row(a.shape, shape, row) * a_width);
    const void* right = advance(b.data, b.dtype, source_row(b.shape, shape, row) * b_width);
    for (int64_t i = 0; i < width; ++i) {
      const float sum =
          read_float(left, a.dtype, a_width == 1 ? 0 : i) + read_float(right, b.dtype, b_width == 1 ? 0 : i);
      write_float(y, a.dtype, row * width + i, sum);
    }
  }
}

}  // namespace

void add_to_residual(const Call& call, const Shape& shape, const Tensor& residual,
                     const std::function<void(void* y, const Tensor& addend)>& compute) {
  if (!residual || residual.shape == shape) return compute(call.output(0, shape), residual);
  const Shape both = broadcast(shape, residual.shape);
  const Buffer<float> result(shape.count());
  compute(result.data(), {});
  add_broadcast({residual.dtype, shape, result.data()}, residual, both, call.output(0, both));
}

}  // namespace catlass
