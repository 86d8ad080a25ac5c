#include "ops/norm.h"

namespace catlass {
namespace {

// Whether `part`, less its leading ones, is the end of `whole`.
bool repeats_into(const Shape& part, const Shape& whole) {
  const int64_t* first = std::find_if(part.begin(), part.end(), [](int64_t size) { return size != 1; });
  const auto axes = part.end() - first;
  return axes <= whole.rank() && std::equal(first, part.end(), whole.end() - axes);
}

}  // namespace

void NormArgs::check() const {
  if (axis < -x.shape.rank() || axis >= x.shape.rank()) {
    fail("the input has shape ", x.shape, ", which has no axis ", axis, " to normalize");
  }
  if (!(epsilon >= 0)) fail("epsilon is ", epsilon, ", but must not be negative");
  const auto check_row = [&](const char* name, const Tensor& row) {
    if (row && (row.shape.count() != width() || !repeats_into(row.shape, x.shape))) {
      fail(name, " has shape ", row.shape, ", but an input of shape ", x.shape, " needs one row of ",
           width());
    }
  };
  check_row("the weight", weight);
  check_row("the bias", bias);
  check_row("the input's bias", input_bias);
  if (residual && residual.shape != x.shape &&
      (residual.shape.count() < width() || !repeats_into(residual.shape, x.shape))) {
    fail("the residual has shape ", residual.shape, ", but needs the input's, ", x.shape,
         ", or its trailing axes");
  }
}

void HeadNormArgs::check() const {
  if (weight.shape.rank() != 2 || x.shape.rank() == 0 || start < 0 ||
      weight.shape.count() > x.shape[-1] - start) {
    fail("the weight has shape ", weight.shape,
         ", but needs [heads, size] that fit in the rows of an input of shape ", x.shape, ", from column ",
         start, " on");
  }
  if (!(epsilon >= 0)) fail("epsilon is ", epsilon, ", but must not be negative");
}

}  // namespace catlass
