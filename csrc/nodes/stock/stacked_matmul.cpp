// MatMul whose constant B is a vector or a stack of matrices.
#include "nodes/linear_adapter.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

constexpr int64_t kMaxMatrices = 4096;

class StackedMatmul final : public LinearAdapter {
 public:
  StackedMatmul(const Node& node, const KernelChoice& choice)
      : LinearAdapter(choice), b_(node.input(1).shape) {
    if (b_.rank() == 0) fail("B is a single number, but needs an axis");
    const Shape matrix = b_.rank() == 1 ? Shape{b_[0], 1} : Shape{b_[-2], b_[-1]};
    const int64_t count = b_.count(0, b_.rank() - 2);
    if (count > kMaxMatrices) decline("B holds more than ", kMaxMatrices, " matrices");
    for (int64_t index = 0; index < count; ++index) {
      const auto view = [=](const Tensor& b, const Tensor&, const Tensor&) {
        return view_matrix({b.dtype, matrix, advance(b.data, b.dtype, index * matrix.count())},
                           /*k_first=*/true);
      };
      add_weight(node, {1}, view);
    }
  }

  void run(const Call& call) const override {
    const Tensor a = call.input(0);
    const int64_t k = b_[b_.rank() == 1 ? 0 : -2];
    const int64_t n = b_.rank() == 1 ? 1 : b_[-1];
    const int64_t m = a.shape.rank() > 1 ? a.shape[-2] : 1;
    const int axes = std::max({a.shape.rank(), b_.rank(), 2}) - 2;
    // The size of a batch axis, with missing ones counted as 1.
    const auto size = [axes](const Shape& shape, int axis) {
      return axis - axes - 2 < -shape.rank() ? 1 : shape[axis - axes - 2];
    };
    Shape shape;
    bool fits = a.shape.rank() > 0 && a.shape[-1] == k;
    for (int axis = 0; axis < axes; ++axis) {
      fits &= size(a.shape, axis) == size(b_, axis) || size(a.shape, axis) == 1 || size(b_, axis) == 1;
      shape.append(size(a.shape, axis) == 1 ? size(b_, axis) : size(a.shape, axis));
    }
    if (!fits) fail("A has shape ", a.shape, ", which cannot be multiplied by B, of shape ", b_);
    if (a.shape.rank() > 1) shape.append(m);
    if (b_.rank() > 1) shape.append(n);
    void* y = call.output(0, shape);

    for (int64_t batch = 0; batch * m * n < shape.count(); ++batch) {
      int64_t in_a = 0;
      int64_t in_b = 0;
      for (int axis = 0; axis < axes; ++axis) {
        const int64_t index = batch / shape.count(axis + 1, axes) % shape[axis];
        in_a = in_a * size(a.shape, axis) + index % size(a.shape, axis);
        in_b = in_b * size(b_, axis) + index % size(b_, axis);
      }
      const WeightPtr weight = weights_[in_b].get(call);
      LinearArgs args;
      args.x = {a.dtype, {m, k}, advance(a.data, a.dtype, in_a * m * k)};
      args.parts = {&weight, 1};
      args.y = advance(y, a.dtype, batch * m * n);
      run_and_report(args, call);
    }
  }

 private:
  Shape b_;
};

}  // namespace

std::unique_ptr<Adapter> make_stacked_matmul(const Node& node, const KernelChoice& choice) {
  return make_adapter<StackedMatmul>(node, choice);
}

}  // namespace catlass
