// Slice, Gather, GatherND and ScatterND. With them a decoder's hidden state never leaves a device. On the
// CPU, only step plans use them.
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

// Copies the slices of input 0 that the indices name. In the output, the axes `arranged` replace `axis`.
void take(const Device* device, const Call& call, int axis, std::span<const int64_t> indices,
          const Shape& arranged) {
  const Tensor x = call.input(0);
  Shape shape(std::span(x.shape.begin(), axis));
  for (const int64_t size : arranged) shape.append(size);
  for (int after = axis + 1; after < x.shape.rank(); ++after) shape.append(x.shape[after]);
  const int64_t bytes = x.shape.count(axis + 1, x.shape.rank()) * size_of(x.dtype);
  char* y = static_cast<char*>(call.output(0, shape));
  if (device) return device->take(y, x.data, x.shape.count(0, axis), x.shape[axis], bytes, indices);
  for (int64_t outer = 0; outer < x.shape.count(0, axis); ++outer) {
    for (const int64_t index : indices)
      y = std::copy_n(static_cast<const char*>(x.data) + (outer * x.shape[axis] + index) * bytes, bytes, y);
  }
}

class Slice final : public Adapter {
 public:
  enum : size_t { kStarts = 1, kEnds, kAxes };

  Slice(const Node& node, const KernelChoice& choice) : device_(choice.device) {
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
    take(device_, call, axis, indices, {std::ssize(indices)});
  }

 private:
  static int64_t number(const Call& call, size_t index, const char* name) {
    const Tensor given = call.input(index);
    if (given.shape != Shape{1}) fail(name, " has shape ", given.shape, ", but needs [1]");
    return read_index(given.data, given.dtype, 0);
  }

  const Device* device_;
};

class Gather final : public Adapter {
 public:
  Gather(const Node& node, const KernelChoice& choice)
      : device_(choice.device), axis_(node.integer("axis")) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0), given = call.input(1);
    const int axis = axis_of(axis_, x.shape);
    std::vector<int64_t> indices(given.shape.count());
    for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = checked_index(given, i, x.shape[axis]);
    take(device_, call, axis, indices, given.shape);
  }

 private:
  const Device* device_;
  int64_t axis_;
};

class GatherNd final : public Adapter {
 public:
  GatherNd(const Node& node, const KernelChoice& choice)
      : device_(*choice.device), batch_axes_(node.integer("batch_dims")) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0), given = call.input(1);
    const int last = given.shape.rank() - 1;
    if (batch_axes_ < 0 || batch_axes_ > last || given.shape[last] < 1 ||
        batch_axes_ + given.shape[last] > x.shape.rank() ||
        !std::equal(x.shape.begin(), x.shape.begin() + batch_axes_, given.shape.begin())) {
      fail("indices of shape ", given.shape, " with batch_dims=", batch_axes_, " do not fit data of shape ",
           x.shape);
    }
    const int first = static_cast<int>(batch_axes_), end = static_cast<int>(first + given.shape[last]);
    // Each tuple becomes one index into the first axes, laid end to end.
    std::vector<int64_t> indices(given.shape.rows());
    for (int64_t i = 0, position = 0; i < std::ssize(indices); ++i) {
      indices[i] = i / given.shape.count(first, last);
      for (int axis = first; axis < end; ++axis)
        indices[i] = indices[i] * x.shape[axis] + checked_index(given, position++, x.shape[axis]);
    }
    Shape shape(std::span(given.shape.begin(), last));
    for (int axis = end; axis < x.shape.rank(); ++axis) shape.append(x.shape[axis]);
    device_.take(call.output(0, shape), x.data, 1, x.shape.count(0, end),
                 x.shape.count(end, x.shape.rank()) * size_of(x.dtype), indices);
  }

 private:
  const Device& device_;
  int64_t batch_axes_;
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
    call.memory().copy(y, x.data, x.shape.count() * size_of(x.dtype));
    for (int64_t i = 0; i < indices.shape[0]; ++i) {
      void* row = advance(y, x.dtype, checked_index(indices, i, x.shape[0]) * width);
      call.memory().copy(row, advance(updates.data, x.dtype, i * width), width * size_of(x.dtype));
    }
  }
};

std::vector<KernelName> no_cpu_kernels() { return {}; }

template <class Concrete>
OpDef take_op(const char* type, std::vector<Port> inputs, std::vector<AttributeDef> attributes,
              int first_version, int last_version = 13) {
  inputs.insert(inputs.begin(), {"data", kFloats});
  return {.domain = kOnnx,
          .type = type,
          .inputs = std::move(inputs),
          .outputs = {{"output", kFloats}},
          .attributes = std::move(attributes),
          .adapter = {no_cpu_kernels, make_adapter<Concrete>},
          .first_version = first_version,
          .last_version = last_version};
}

}  // namespace

const std::vector<OpDef>& take_ops() {
  static const std::vector<OpDef> ops = {
      take_op<Slice>(
          "Slice", {{"starts", kIndices}, {"ends", kIndices}, {"axes", kIndices, true}, unsupported("steps")},
          {}, 11),
      take_op<Gather>("Gather", {{"indices", kIndices}}, {{"axis", 0}}, 11),
      take_op<GatherNd>("GatherND", {{"indices", kIndices}}, {{"batch_dims", 0}}, 12),
      take_op<ScatterNd>("ScatterND", {{"indices", kIndices}, {"updates", kFloats}},
                         {fixed("reduction", "none")}, 11, 18)};
  return ops;
}

}  // namespace catlass
