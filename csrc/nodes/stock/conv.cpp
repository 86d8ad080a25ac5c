// Conv with a weight that the option `weights` rounds. Each position's window is one row of a linear op.
#include "core/buffer.h"
#include "cpu/schedule/row_chunks.h"
#include "nodes/linear_adapter.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kX, kWeight, kBias };

// The default is the missing height of a convolution along one axis.
struct Axis {
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;
  int64_t size = 1;  // of the input

  int64_t positions() const {
    const int64_t room = size + pad_before + pad_after - dilation * (taps - 1) - 1;
    if (room < 0) fail("an axis of the input has size ", size, ", which is less than the kernel covers");
    return room / stride + 1;
  }
  // May lie in the padding.
  int64_t source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad_before;
  }
  bool holds(int64_t index) const { return index >= 0 && index < size; }
};

Axis read_axis(const Node& node, int axis, int axes) {
  const auto number = [&](const char* name, int index, int count, int64_t least) {
    const Integers& list = node.list(name);
    if (list.empty()) return least;
    if (std::ssize(list) != count || list[index] < least || list[index] > kMaxMatrixSide)
      decline(name, " is [", join(list), "], but needs ", count, " numbers from ", least, " on");
    return list[index];
  };
  return {node.input(kWeight).shape[2 + axis], number("strides", axis, axes, 1),
          number("dilations", axis, axes, 1), number("pads", axis, 2 * axes, 0),
          number("pads", axes + axis, 2 * axes, 0)};
}

// One run's sizes. A row is an image and a position in it.
struct Windows {
  Axis down;
  Axis across;
  int64_t channels;

  int64_t width() const { return channels * down.taps * across.taps; }
  int64_t positions() const { return down.positions() * across.positions(); }

  template <class Element>
  void gather(const Element* images, Range rows, Element* out) const {
    const int64_t in_image = positions();
    const int64_t in_line = across.positions();
    const int64_t plane = down.size * across.size;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Element* channel = images + row / in_image * channels * plane;
      const int64_t y = row % in_image / in_line;
      const int64_t x = row % in_line;
      for (int64_t index = 0; index < channels; ++index, channel += plane) {
        for (int64_t i = 0; i < down.taps; ++i) {
          const int64_t line = down.source(y, i);
          for (int64_t j = 0; j < across.taps; ++j) {
            const int64_t column = across.source(x, j);
            *out++ = down.holds(line) && across.holds(column) ? channel[line * across.size + column] : 0;
          }
        }
      }
    }
  }

  // From results[row][filter] to images[image][filter][position].
  template <class Element>
  void scatter(const Element* results, Range rows, int64_t filters, Element* images) const {
    const int64_t in_image = positions();
    for (int64_t image = rows.begin / in_image; image * in_image < rows.end; ++image) {
      const Range own = rows.intersect({image * in_image, (image + 1) * in_image});
      for (int64_t filter = 0; filter < filters; ++filter) {
        Element* out = images + (image * filters + filter) * in_image + own.begin % in_image;
        for (int64_t row = own.begin; row < own.end; ++row)
          *out++ = results[(row - rows.begin) * filters + filter];
      }
    }
  }
};

class Conv final : public LinearAdapter {
 public:
  Conv(const Node& node, const KernelChoice& choice)
      : LinearAdapter(choice), weight_(node.input(kWeight).shape) {
    const int axes = weight_.rank() - 2;
    if (axes != 1 && axes != 2) decline("it runs along ", axes, " axes, and we take 1 or 2");
    const Integers& kernel = node.list("kernel_shape");
    if (!kernel.empty() && !std::equal(kernel.begin(), kernel.end(), weight_.begin() + 2, weight_.end()))
      decline("kernel_shape is not that of the weight");
    windows_ = {axes == 2 ? read_axis(node, 0, axes) : Axis{}, read_axis(node, axes - 1, axes), weight_[1]};
    const Shape matrix = {weight_[0], windows_.width()};
    add_float_weight(node, choice, kWeight, [=](const Tensor& weight) {
      return view_matrix({weight.dtype, matrix, weight.data}, /*k_first=*/false);
    });
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX);
    if (x.shape.rank() != weight_.rank() || x.shape[1] != weight_[1])
      fail("the input has shape ", x.shape, ", which does not fit a weight of shape ", weight_);
    Windows windows = windows_;
    Shape shape = {x.shape[0], weight_[0]};
    if (weight_.rank() == 4) {
      windows.down.size = x.shape[2];
      shape.append(windows.down.positions());
    }
    windows.across.size = x.shape[-1];
    shape.append(windows.across.positions());
    const WeightPtr weight = weights_[0].get(call);
    LinearArgs args = fixed_;
    args.x = {x.dtype, {checked_product(x.shape[0], windows.positions()), windows.width()}};
    args.parts = {&weight, 1};
    args.bias = call.input(kBias);
    args.check();
    void* y = call.output(0, shape);
    if (shape.count() == 0) return;
    const auto run_rows = x.dtype == DType::kFloat32 ? &Conv::run_rows<uint32_t> : &Conv::run_rows<uint16_t>;
    cpu::for_row_chunks(call, args.x.shape[0], [&](Range rows, const Executor& executor) {
      (this->*run_rows)(args, windows, x.data, rows, y, executor);
    });
    call.report(args.cost());
  }

 private:
  template <class Element>
  void run_rows(LinearArgs args, const Windows& windows, const void* x, Range rows, void* y,
                const Executor& executor) const {
    const Buffer<Element> gathered(rows.size() * windows.width());
    const Buffer<Element> results(rows.size() * weight_[0]);
    windows.gather(static_cast<const Element*>(x), rows, gathered.data());
    args.x = {args.x.dtype, {rows.size(), windows.width()}, gathered.data()};
    args.y = results.data();
    kernel_->run(args, executor);
    windows.scatter(results.data(), rows, weight_[0], static_cast<Element*>(y));
  }

  const Shape weight_;
  Windows windows_;
};

std::unique_ptr<Adapter> create(const Node& node, const KernelChoice& choice) {
  if (!node.input(kWeight).constant) decline("the weight is not a constant");
  if (node.precision == Precision::kStored) decline("the CPU provider is as fast with the stored weight");
  return make_adapter<Conv>(node, choice);
}

}  // namespace

OpDef stock_conv_op() {
  return {.domain = kOnnx,
          .type = "Conv",
          .inputs = {{"X", kFloats}, {"W", kFloats}, {"B", kFloats, true}},
          .outputs = {{"Y", kFloats}},
          .attributes = {fixed("auto_pad", "NOTSET"),
                         {"dilations", Integers{}},
                         fixed("group", 1),
                         {"kernel_shape", Integers{}},
                         {"pads", Integers{}},
                         {"strides", Integers{}}},
          .adapter = {kernel_names<LinearKernel>, create},
          .last_version = 22};
}

}  // namespace catlass
