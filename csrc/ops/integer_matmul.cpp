#include "ops/integer_matmul.h"

namespace catlass {

Shape IntegerArgs::check() const {
  if (a.shape.rank() == 0 || a.shape[-1] != b->k) {
    fail("the input has shape ", a.shape, ", but the weight needs a last axis of K=", b->k);
  }
  const auto check_count = [](const char* name, const Tensor& tensor, int64_t count, const char* unit) {
    if (tensor && tensor.shape.count() != 1 && tensor.shape.count() != count) {
      fail(name, " has shape ", tensor.shape, ", but needs one element, or one for each of ", count, " ",
           unit);
    }
  };
  check_count("A's zero point", a_zero, a.shape.rows(), "rows");
  if (a_scale && a_scale.shape.count() != 1)
    fail("A's scale has shape ", a_scale.shape, ", but needs one element");
  check_count("B's zero point", b_zero, b->n, "columns");
  check_count("B's scale", b_scale, b->n, "columns");
  check_count("the bias", bias, b->n, "columns");
  return a.shape.with(-1, b->n);
}

int zero_point_at(const Tensor& zero_point, int64_t index) {
  if (!zero_point) return 0;
  const uint8_t byte =
      static_cast<const uint8_t*>(zero_point.data)[zero_point.shape.count() == 1 ? 0 : index];
  return zero_point.dtype == DType::kInt8 ? static_cast<int8_t>(byte) : byte;
}

float scale_at(const Tensor& scale, int64_t index, float missing) {
  return scale ? static_cast<const float*>(scale.data)[scale.shape.count() == 1 ? 0 : index] : missing;
}

WeightView view_integer_weight(const Tensor& matrix) {
  static constexpr float kOne = 1;
  WeightView view = view_matrix(matrix, /*k_first=*/true);
  view.scales = {.data = &kOne, .float_type = DType::kFloat32, .column_stride = 0};
  return view;
}

}  // namespace catlass
