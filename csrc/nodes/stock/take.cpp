// Gather and ScatterND, for step plans.
#include "core/buffer.h"
#include "core/scalar.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

const std::vector<DType> kIndices = {DType::kInt64, DType::kInt32};

int axis_of(int64_t axis, const Shape& shape) {
  if (axis < -shape.rank() || axis >= shape.rank())
    fail("the input has shape ", shape, ", which has no axis ", axis);
  return static_cast<int>(axis < 0 ? axis + shape.rank() : axis);
}

// Counted from the start of an axis of `size`.
int64_t checked_index(const Tensor& indices, int64_t position, int64_t size) {
  const int64_t index = read_index(indices.data, indices.dtype, position);
  if (index < -size || index >= size)
    fail("index ", index, " at position ", position, " is outside an axis of ", size);
  return index < 0 ? index + size : index;
}

class Gather final : public Adapter {
 public:
  Gather(const Node& node, const KernelChoice&) : axis_(node.integer("axis")) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0), given = call.input(1);
    const int axis = axis_of(axis_, x.shape);
    std::vector<int64_t> indices(given.shape.count());
    for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = checked_index(given, i, x.shape[axis]);
    Shape shape(std::span(x.shape.begin(), axis));
    for (const int64_t size : given.shape) shape.append(size);
    for (int after = axis + 1; after < x.shape.rank(); ++after) shape.append(x.shape[after]);
    const int64_t bytes = x.shape.count(axis + 1, x.shape.rank()) * size_of(x.dtype);
    char* y = static_cast<char*>(call.output(0, shape));
    for (int64_t outer = 0; outer < x.shape.count(0, axis); ++outer) {
      for (const int64_t index : indices)
        y = std::copy_n(static_cast<const char*>(x.data) + (outer * x.shape[axis] + index) * bytes, bytes, y);
    }
  }

 private:
  int64_t axis_;
};

// Replaces whole rows.
class ScatterNd final : public Adapter {
 public:
  ScatterNd(const Node& node, const KernelChoice&) {
    const Shape& indices = node.input(1).shape;
    if (indices.rank() != 2 || indices[1] != 1) decline("its indices may not be [n, 1]");
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(0), indices = call.input(1), updates = call.input(2);
    require_shape("indices", indices, {indices.shape[0], 1});
    require_shape("updates", updates, x.shape.with(0, indices.shape[0]));
    const int64_t width = x.shape.count(1, x.shape.rank());
    void* y = call.output(0, x.shape);
    copy_bytes(y, x.data, x.shape.count() * size_of(x.dtype));
    for (int64_t i = 0; i < indices.shape[0]; ++i) {
      void* row = advance(y, x.dtype, checked_index(indices, i, x.shape[0]) * width);
      copy_bytes(row, advance(updates.data, x.dtype, i * width), width * size_of(x.dtype));
    }
  }
};

std::vector<KernelName> no_cpu_kernels() { return {}; }

template <class Concrete>
OpDef take_op(const char* type, std::vector<Port> inputs, std::vector<AttributeDef> attributes) {
  inputs.insert(inputs.begin(), {"data", kFloats});
  return {.domain = kOnnx,
          .type = type,
          .inputs = std::move(inputs),
          .outputs = {{"output", kFloats}},
          .attributes = std::move(attributes),
          .adapter = {no_cpu_kernels, make_adapter<Concrete>}};
}

}  // namespace

const std::vector<OpDef>& take_ops() {
  static const std::vector<OpDef> ops = {
      take_op<Gather>("Gather", {{"indices", kIndices}}, {{"axis", 0}}),
      take_op<ScatterNd>("ScatterND", {{"indices", kIndices}, {"updates", kFloats}},
                         {fixed("reduction", "none")})};
  return ops;
}

}  // namespace catlass
