// ConvInteger as a product of patches and filters.
//
// The input is copied with its channels last. A patch is then one run of bytes for each row of the filter,
// and serves as a row of A where it lies. A sequence counts as an image that is one element wide.
#include <cstring>

#include "core/buffer.h"
#include "nodes/stock/integer_weight.h"
#include "nodes/stock/stock.h"
#include "nodes/weight_input.h"
#include "ops/stack.h"

namespace catlass {
namespace {

enum : size_t { kX, kW, kXZero, kWZero };

// The most elements of A in one product. The kernel copies only a few products' patches at a time.
constexpr int64_t kProductElements = 1 << 20;

Shape as_images(Shape shape) {
  if (shape.rank() == 3) shape.append(1);
  return shape;
}

// The filters as B, with K in the order of a patch: row, column, channel.
struct Filters final : PackedWeight {
  Filters(const Tensor& w, const Tensor& zero_point, const ProductKernel& kernel)
      : PackedWeight(w.shape[0], w.shape.count(1, w.shape.rank())),
        codes(reordered(w)),
        weight(Stack("w", {w.dtype, {k, n}, codes.data()}, {.packed_type = w.dtype, .k_first = true}).first),
        tables(weight, zero_point) {
    weight.b.packed = kernel.pack(weight.b);
    if (weight.b.packed) codes = std::vector<uint8_t>();
  }
  int64_t bytes() const override { return weight.bytes(); }

  std::vector<uint8_t> reordered(const Tensor& w) const {
    std::vector<uint8_t> out(n * k);
    const int64_t channels = w.shape[1];
    const int64_t taps = k / channels;
    const uint8_t* from = static_cast<const uint8_t*>(w.data);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t filter = 0; filter < n; ++filter)
          out[(tap * channels + channel) * n + filter] = from[filter * k + channel * taps + tap];
      }
    }
    return out;
  }

  std::vector<uint8_t> codes;
  IntegerWeight weight;
  ColumnTables tables;
};

class ConvInteger final : public KernelAdapter<ProductKernel, WeightsAdapter> {
 public:
  ConvInteger(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), mover_(choice.helper<MoveKernel>()), w_(node.input(kW).shape) {
    if (!node.input(kW).constant || (node.input(kWZero) && !node.input(kWZero).constant))
      decline("the weight is not a constant");
    if (w_.rank() < 3 || w_.rank() > 4 || w_.count() == 0)
      decline("the filters need one or two spatial axes");
    require_same_type(node, {kX, kXZero});
    require_same_type(node, {kW, kWZero});
    check_count("w's zero point", node.input(kWZero), w_[0], "filters");
    const Integers& kernel_shape = node.list("kernel_shape");
    if (!kernel_shape.empty() && !std::ranges::equal(kernel_shape, std::span(w_.begin() + 2, w_.end())))
      fail("w has shape ", w_, ", which the attribute kernel_shape contradicts");
    const ConvSettings given = {node.list("strides"), node.list("dilations"), node.list("pads")};
    settings_ = given.for_axes(w_.rank() - 2);
    if (w_.rank() == 3) {
      settings_.strides.push_back(1);
      settings_.dilations.push_back(1);
      settings_.pads = {settings_.pads[0], 0, settings_.pads[1], 0};
    }
    if (settings_.dilations[1] > 1) decline("the filters are dilated along their last axis");
    weights_.emplace_back(node, WeightInput::Indices{.values = kW, .extra = kWZero},
                          [this](const WeightInput::Tensors& tensors, Lifetime) {
                            return std::make_shared<Filters>(tensors[0], tensors[2], *kernel_);
                          });
  }

  const char* compute() const override { return "int8"; }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX);
    const Tensor x_zero = call.input(kXZero);
    if (x.shape.rank() != w_.rank() || x.shape[1] != w_[1])
      fail("x has shape ", x.shape, " and w ", w_, ", but they need as many axes and channels");
    if (x_zero && x_zero.shape.count() != 1)
      fail("x's zero point has shape ", x_zero.shape, ", but needs one element");
    Shape shape = x.shape.with(1, w_[0]);
    for (int axis = 2; axis < shape.rank(); ++axis)
      shape = shape.with(axis, settings_.output_size(axis - 2, x.shape[axis], w_[axis]));
    void* y = call.output(0, shape);
    if (shape.count() == 0) return;

    const Shape input = as_images(x.shape);
    const Shape padded = {input[0], input[2] + settings_.pads[0] + settings_.pads[2],
                          input[3] + settings_.pads[1] + settings_.pads[3], input[1]};
    const Buffer<uint8_t> staged(padded.count());
    std::memset(staged.data(), zero_points(x_zero, 1)[0], padded.count());
    mover_->run({x.data, staged.data(), 1, {channels_last(input, padded)}}, call);

    const Buffer<int32_t> sums(shape.count());
    multiply(call, {x.dtype, padded, staged.data()}, x_zero, as_images(shape), sums.data());
    const int64_t filters = shape[1];
    const int64_t positions = shape.count(2, shape.rank());
    const Box channels_first = {{{shape[0], filters * positions, filters * positions},
                                 {filters, 1, positions},
                                 {positions, filters, 1}}};
    mover_->run({sums.data(), y, sizeof(int32_t), {channels_first}}, call);
  }

 private:
  Box channels_last(const Shape& input, const Shape& padded) const {
    const int64_t channels = input[1];
    const int64_t row = padded.count(2, 4);
    return {.axes = {{input[0], input.count(1, 4), padded.count(1, 4)},
                     {input[2], input[3], row},
                     {input[3], 1, channels},
                     {channels, input.count(2, 4), 1}},
            .to_start = settings_.pads[0] * row + settings_.pads[1] * channels};
  }

  // Writes the sums of an output of this shape with their channels last.
  void multiply(const Call& call, const Tensor& staged, const Tensor& zero_point, const Shape& output,
                int32_t* sums) const {
    const auto filters = std::static_pointer_cast<const Filters>(weights_[0].get(call));
    const int64_t channels = staged.shape[3];
    const int64_t row = staged.shape.count(2, 4);
    std::vector<int64_t> starts;
    for (int64_t image = 0; image < output[0]; ++image) {
      for (int64_t i = 0; i < output[2]; ++i) {
        const int64_t top = (image * staged.shape[1] + i * settings_.strides[0]) * row;
        for (int64_t j = 0; j < output[3]; ++j) starts.push_back(top + j * settings_.strides[1] * channels);
      }
    }
    Operand patches;
    patches.data = staged.data;
    patches.type = staged.dtype;
    patches.k = filters->k;
    patches.run = as_images(w_)[3] * channels;
    patches.run_stride = settings_.dilations[0] * row;
    const int64_t most_rows = std::min<int64_t>(std::ssize(starts), ceil_div(kProductElements, patches.k));
    const std::vector<int32_t> zeros = zero_points(zero_point, most_rows);
    ProductArgs args;
    args.y_type = DType::kInt32;
    for (const Range rows : Chunks{{0, std::ssize(starts)}, most_rows}) {
      patches.row_starts = starts.data() + rows.begin;
      patches.lines = rows.size();
      args.add({.term = {patches, &filters->weight.b},
                .a_zero = zeros.data(),
                .b_zero = filters->tables.zeros.data(),
                .b_sums = filters->tables.sums.data(),
                .y = sums + rows.begin * filters->n,
                .ldy = filters->n});
    }
    run_and_report(args, call);
  }

  std::unique_ptr<MoveKernel> mover_;
  Shape w_;
  ConvSettings settings_;  // for two axes
};

}  // namespace

OpDef conv_integer_op() {
  return {.domain = kOnnx,
          .type = "ConvInteger",
          .inputs = {{"x", kBytes},
                     {"w", kBytes},
                     {"x_zero_point", kBytes, true},
                     {"w_zero_point", kBytes, true}},
          .outputs = {{"y", {DType::kInt32}}},
          .attributes = {{"strides", Integers{}},
                         {"dilations", Integers{}},
                         {"pads", Integers{}},
                         {"kernel_shape", Integers{}},
                         fixed("auto_pad", "NOTSET"),
                         fixed("group", 1)},
          .adapter = factory_of<ConvInteger>,
          .first_version = 10,
          .last_version = 10};
}

}  // namespace catlass
