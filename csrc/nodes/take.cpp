// Slice and Gather, on the GPU only. With them a decoder's hidden state never leaves it.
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

// The indices, in the shape `arranged`, take the place of `axis`.
void take(const Call& call, int axis, std::span<const int64_t> indices, const Shape& arranged) {
  const Tensor x = call.input(0);
  Shape shape(std::span(x.shape.begin(), axis));
  for (const int64_t size : arranged) shape.append(size);
  for (int after = axis + 1; after < x.shape.rank(); ++after) shape.append(x.shape[after]);
  gpu().take(call.output(0, shape), x.data, x.shape.count(0, axis), x.shape[axis],
             x.shape.count(axis + 1, x.shape.rank()) * size_of(x.dtype), indices);
}

class Slice final : public Adapter {
 public:
  enum : size_t { kStarts = 1, kEnds, kAxes };

  Slice(const Node& node, const KernelChoice&) {
    if (node.input(kEnds).shape != Shape{1}) decline("it may cut more than one axis");
  }

  void run(const Call& call) const override {
    const Shape shape = call.input(0).shape;
    const int axis = axis_of(call.input(kAxes) ? number(call, kAxes, "axes") : 0, shape);
    const auto place = [size = shape[axis]](int64_t given) {
      return std::clamp<int64_t>(given < 0 ? given + size : given, 0, size);
    };
    std::vector<int64_t> indices;
    for (int64_t i = place(number(call, kStarts, "starts")), end = place(number(call, kEnds, "ends"));
         i < end; ++i)
      indices.push_back(i);
    take(call, axis, indices, {std::ssize(indices)});
  }

 private:
  static int64_t number(const Call& call, size_t index, const char* name) {
    const Tensor given = call.input(index);
    if (given.shape != Shape{1}) fail(name, " has shape ", given.shape, ", but needs [1]");
    return read_index(given.data, given.dtype, 0);
  }
};

class Gather final : public Adapter {
 public:
  Gather(const Node& node, const KernelChoice&) : axis_(node.integer("axis")) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0), given = call.input(1);
    const int axis = axis_of(axis_, x.shape);
    const int64_t size = x.shape[axis];
    std::vector<int64_t> indices(given.shape.count());
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      const int64_t index = read_index(given.data, given.dtype, i);
      if (index < -size || index >= size)
        fail("index ", index, " at position ", i, " is outside an axis of ", size);
      indices[i] = index < 0 ? index + size : index;
    }
    take(call, axis, indices, given.shape);
  }

 private:
  int64_t axis_;
};

std::vector<KernelName> no_cpu_kernels() { return {}; }

}  // namespace

const OpDef& slice_op() {
  static const OpDef op = {.domain = kOnnx,
                           .type = "Slice",
                           .inputs = {{"data", kFloats},
                                      {"starts", kIndices},
                                      {"ends", kIndices},
                                      {"axes", kIndices, true},
                                      unsupported("steps")},
                           .outputs = {{"output", kFloats}},
                           .attributes = {},
                           .kernels = no_cpu_kernels,
                           .create = make_adapter<Slice>,
                           .first_version = 11,
                           .last_version = 13};
  return op;
}

const OpDef& gather_op() {
  static const OpDef op = {.domain = kOnnx,
                           .type = "Gather",
                           .inputs = {{"data", kFloats}, {"indices", kIndices}},
                           .outputs = {{"output", kFloats}},
                           .attributes = {{"axis", int64_t{0}}},
                           .kernels = no_cpu_kernels,
                           .create = make_adapter<Gather>,
                           .first_version = 11,
                           .last_version = 13};
  return op;
}

}  // namespace catlass
