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

class GatherRows final : public Adapter {
 public:
  void run(const Call& call) const override {
    const Tensor x = call.input(0), indices = call.input(1);
    const int64_t rows = x.shape[0], width = x.shape.count(1, x.shape.rank());
    float* y = static_cast<float*>(call.output(0, x.shape.with(0, indices.shape[0])));
    for (int64_t i = 0; i < indices.shape[0]; ++i) {
      const int64_t row = static_cast<const int64_t*>(indices.data)[i];
      if (row < -rows || row >= rows)
        fail("index ", row, " at position ", i, " is outside an axis of ", rows);
      std::copy_n(static_cast<const float*>(x.data) + (row < 0 ? row + rows : row) * width, width,
                  y + i * width);
    }
  }
};

std::unique_ptr<Adapter> adapter_for(std::string_view op_type, const StaticInput& a, const StaticInput& b) {
  if (a.dtype != DType::kFloat32 || a.shape.rank() == 0 || !b.has_shape) return nullptr;
  if (op_type == "Gather")
    return b.dtype == DType::kInt64 && b.shape.rank() == 1 ? std::make_unique<GatherRows>() : nullptr;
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
