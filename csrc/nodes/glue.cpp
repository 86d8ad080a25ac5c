#include "nodes/glue.h"

#include <cstring>

namespace catlass {
namespace {

template <class Operation>
class Elementwise final : public Adapter {
 public:
  void run(const Call& call) const override {
    const Tensor a = call.input(0), b = call.input(1);
    const bool is_number = b.shape.count() == 1 && b.shape.rank() <= a.shape.rank();
    if (!is_number && a.shape != b.shape)
      fail("the inputs have shapes ", a.shape, " and ", b.shape, "; they must agree");
    const float *left = static_cast<const float*>(a.data), *right = static_cast<const float*>(b.data);
    float* y = static_cast<float*>(call.output(0, a.shape));
    const int64_t count = a.shape.count();
    if (is_number) {
      std::transform(left, left + count, y, [number = *right](float x) { return Operation()(x, number); });
    } else {
      std::transform(left, left + count, right, y, Operation());
    }
  }
};

// The row that an index names. A negative one counts from the end.
int64_t row_at(const Tensor& indices, int64_t position, int64_t rows) {
  const int64_t row = static_cast<const int64_t*>(indices.data)[position];
  if (row < -rows || row >= rows)
    fail("index ", row, " at position ", position, " is outside an axis of ", rows);
  return row < 0 ? row + rows : row;
}

class GatherRows final : public Adapter {
 public:
  void run(const Call& call) const override {
    const Tensor x = call.input(0), indices = call.input(1);
    const int64_t width = x.shape.count(1, x.shape.rank());
    float* y = static_cast<float*>(call.output(0, x.shape.with(0, indices.shape[0])));
    for (int64_t i = 0; i < indices.shape[0]; ++i)
      std::copy_n(static_cast<const float*>(x.data) + row_at(indices, i, x.shape[0]) * width, width,
                  y + i * width);
  }
};

class ScatterRows final : public Adapter {
 public:
  void run(const Call& call) const override {
    const Tensor x = call.input(0), indices = call.input(1), updates = call.input(2);
    const int64_t count = indices.shape[0];
    if (indices.shape != Shape{count, 1} || updates.shape != x.shape.with(0, count))
      fail("indices and updates have shapes ", indices.shape, " and ", updates.shape, ", but need ",
           Shape{count, 1}, " and ", x.shape.with(0, count));
    const int64_t width = x.shape.count(1, x.shape.rank());
    float* y = static_cast<float*>(call.output(0, x.shape));
    std::copy_n(static_cast<const float*>(x.data), x.shape.count(), y);
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(static_cast<const float*>(updates.data) + i * width, width,
                  y + row_at(indices, i, x.shape[0]) * width);
  }
};

std::unique_ptr<Adapter> adapter_for(std::string_view op_type, const StaticInput& a, const StaticInput& b) {
  if (a.dtype != DType::kFloat32 || a.shape.rank() == 0 || !b.has_shape) return nullptr;
  if (op_type == "Gather")
    return b.dtype == DType::kInt64 && b.shape.rank() == 1 ? std::make_unique<GatherRows>() : nullptr;
  if (op_type == "ScatterND")
    return b.shape.rank() == 2 && b.shape[1] == 1 ? std::make_unique<ScatterRows>() : nullptr;
  if (a.shape != b.shape && !(b.constant && b.shape.count() == 1 && b.shape.rank() <= 1)) return nullptr;
  if (op_type == "Add") return std::make_unique<Elementwise<std::plus<float>>>();
  return std::make_unique<Elementwise<std::multiplies<float>>>();
}

}  // namespace

std::shared_ptr<Runnable> make_glue(std::string_view op_type, const Node& node) {
  auto glue = std::make_shared<Runnable>(node);
  glue->label = concat(op_type, " '", node.name, "'");
  glue->adapter = adapter_for(op_type, node.input(0), node.input(1));
  if (!glue->adapter) return nullptr;
  for (Runnable::Input& input : glue->inputs) {
    Tensor& constant = input.constant;
    if (!constant) continue;
    const char* data = static_cast<const char*>(constant.data);
    constant.data =
        glue->own_constants.emplace_back(data, data + constant.shape.count() * size_of(constant.dtype))
            .data();
  }
  return glue;
}

}  // namespace catlass
