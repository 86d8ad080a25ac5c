#include "ops/conv.h"

#include "core/buffer.h"
#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kX, kW, kBias };

// Staged elements in one call of the kernel. Small images share a call, so that it has work for every thread.
constexpr int64_t kWaveElements = 1 << 18;

ConvSettings settings_of(const Node& node) {
  return {node.list("strides"), node.list("dilations"), node.list("pads")};
}

bool is_blocked(const Node& node) { return node.choice("format", std::array{"plain", "blocked"}); }

class Conv final : public ProductAdapter {
 public:
  Conv(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        mover_(choice.helper<MoveKernel>()),
        settings_(settings_of(node)),
        blocked_(is_blocked(node)),
        kernel_shape_(node.list("kernel_shape")),
        out_channels_(node.integer("out_channels")) {
    require_same_type(node, {kX, kW});
    if (node.input(kBias).dtype != DType::kFloat32) require_same_type(node, {kX, kBias});
    if (blocked_ && (kernel_shape_.size() < 2 || kernel_shape_.size() > 3 || out_channels_ < 0))
      fail("format=blocked needs the attributes kernel_shape, of 2 or 3 sizes, and out_channels");
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX), w = call.input(kW);
    if (blocked_) return run_blocked(call, x, w);
    const ConvPlan plan(x.shape, w.shape, settings_);
    const bool same_kernel = kernel_shape_.empty() ||
                             std::ranges::equal(kernel_shape_, std::span(w.shape.begin() + 2, w.shape.end()));
    if (!same_kernel || (out_channels_ >= 0 && out_channels_ != w.shape[0]))
      fail("w has shape ", w.shape, ", which the attributes kernel_shape and out_channels contradict");
    convolve(call, plan, x, w, call.output(0, plan.y));
  }

 private:
  void run_blocked(const Call& call, const Tensor& x, const Tensor& w) const {
    const bool deep = kernel_shape_.size() == 3;
    const Shape& stored = x.shape;
    if (stored.rank() != (deep ? 6 : 5) || stored[-1] != kChannelRun)
      fail("x has shape ", stored, ", but needs ", deep ? "[N, D, C1, H, W, 16]" : "[N, C1, H, W, 16]");
    const int64_t channels = checked_product(stored[-4], kChannelRun);
    Shape filter = {out_channels_, channels};
    for (const int64_t size : kernel_shape_) filter.append(size);
    const Layout images = deep ? Layout::kNdc1hwc0 : Layout::kNc1hwc0;
    const int bits = bits_of(x.dtype);
    const TiledLayout x_layout(images,
                               deep ? Shape{stored[0], channels, stored[1], stored[3], stored[4]}
                                    : Shape{stored[0], channels, stored[2], stored[3]},
                               bits);
    const TiledLayout w_layout(deep ? Layout::kFilter3d : Layout::kFilter2d, filter, bits);
    require_shape("w", w, {w_layout.tiled});
    const ConvPlan plan(x_layout.plain, filter, settings_);
    const TiledLayout y_layout(images, plan.y, bits);
    const auto room = [&](const Shape& shape) {
      return Buffer<char>(checked_product(shape.count(), bits / 8));
    };
    const Buffer<char> plain_x = room(x_layout.plain), plain_w = room(filter), plain_y = room(plan.y);
    mover_->run(x_layout.to_plain(x.data, plain_x.data()), call);
    mover_->run(w_layout.to_plain(w.data, plain_w.data()), call);
    convolve(call, plan, {x.dtype, x_layout.plain, plain_x.data()}, {w.dtype, filter, plain_w.data()},
             plain_y.data());
    mover_->run(y_layout.to_tiled(plain_y.data(), call.output(0, y_layout.tiled)), call);
  }

  void convolve(const Call& call, const ConvPlan& plan, const Tensor& x, const Tensor& w, void* y) const {
    const DType type = x.dtype;
    const int64_t images = x.shape[0], filters = w.shape[0], bytes = size_of(type),
                  k = std::ssize(plan.row_starts);
    const auto bias = FloatTable::by_group("bias", call.input(kBias), -1, filters);
    if (plan.y.count() == 0) return;
    if (kernel_->convolve({x, w, bias.row(), settings_.for_axes(x.shape.rank() - 2), plan.y, y}, call))
      return call.report({2 * plan.y.count() * k, w.shape.count() * bytes});
    const int64_t wide_elements = checked_product(filters, plan.positions);
    const int64_t wave =
        std::clamp<int64_t>(kWaveElements / std::max(plan.staged_elements, wide_elements), 1, images);
    const LaneBuffer<char> staged(static_cast<int>(wave),
                                  checked_product(plan.staged_elements, bytes) + kCacheLine);
    const LaneBuffer<char> wide(static_cast<int>(wave), checked_product(wide_elements, bytes));
    for (int64_t first = 0; first < images; first += wave) {
      const int count = static_cast<int>(std::min(wave, images - first));
      ProductArgs args;
      args.y_type = type;
      std::deque<Operand> patches;
      for (int i = 0; i < count; ++i) {
        std::fill_n(staged[i] + plan.staged_elements * bytes, kCacheLine, 0);
        mover_->run(plan.stage(advance(x.data, type, (first + i) * x.shape.count(1, x.shape.rank())),
                               staged[i], bytes),
                    call);
        const Operand& b = patches.emplace_back(plan.patches(staged[i], type));
        Product product;
        product.term = {Stack("w", {type, {filters, k}, w.data}, {}).first, &b};
        product.row_bias = bias.row();
        product.y = wide[i];
        product.ldy = plan.positions;
        args.add(product);
      }
      run_and_report(args, call);
      for (int i = 0; i < count; ++i)
        mover_->run(
            plan.unstage(wide[i], advance(y, type, (first + i) * plan.y.count(1, plan.y.rank())), bytes),
            call);
    }
  }

  std::unique_ptr<MoveKernel> mover_;
  ConvSettings settings_;
  bool blocked_;
  Integers kernel_shape_;
  int64_t out_channels_;
};

std::vector<OutputRule> infer(const Node& node) {
  const Shape &x = node.input(kX).shape, &w = node.input(kW).shape;
  const bool blocked = is_blocked(node);
  const int axes = x.rank() - 2 - blocked;
  const Integers kernel =
      blocked ? node.list("kernel_shape") : Integers(w.begin() + std::min(2, w.rank()), w.end());
  if (axes < 2 || axes > 3 || std::ssize(kernel) != axes) return {};
  const ConvSettings settings = settings_of(node).for_axes(axes);
  const int channel_axis = blocked && axes == 3 ? 2 : 1;
  std::vector<Extent> extents = {{kX, 0}};
  for (int axis = 0; axis < axes; ++axis)
    extents.push_back(
        {.size = settings.output_size(axis, x[axis + 1 + (axis + 1 >= channel_axis)], kernel[axis])});
  extents.insert(
      extents.begin() + channel_axis,
      blocked ? Extent{.size = node.integer("out_channels")}.in_runs(node, kChannelRun) : Extent{kW, 0});
  if (blocked) extents.push_back({.size = kChannelRun});
  return {{node.input(kX).dtype, extents}};
}

}  // namespace

OpDef conv_op() {
  return {.domain = kDomain,
          .type = "Conv",
          .inputs = {{"x", kFloats}, {"w", kFloats}, {"bias", kFloats, true}},
          .outputs = {{"y", kFloats}},
          .attributes = {{"strides", Integers{}},
                         {"dilations", Integers{}},
                         {"pads", Integers{}},
                         {"format", "plain"},
                         {"kernel_shape", Integers{}},
                         {"out_channels", -1},
                         {"variant", "auto"}},
          .adapter = factory_of<Conv>,
          .infer = infer};
}

}  // namespace catlass
