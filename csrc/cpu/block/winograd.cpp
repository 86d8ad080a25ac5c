#include "cpu/block/winograd.h"

#include "cpu/schedule/parallel.h"
#include "ops/stack.h"

namespace catlass::cpu {
namespace {

constexpr int kMixed = 6, kOutputs = 4, kTaps = 3;
constexpr float kInputMix[kMixed][kMixed] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                             {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constexpr float kFilterMix[kMixed][kTaps] = {{1 / 4.f, 0, 0},
                                             {-1 / 6.f, -1 / 6.f, -1 / 6.f},
                                             {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                                             {1 / 24.f, 1 / 12.f, 1 / 6.f},
                                             {1 / 24.f, -1 / 12.f, 1 / 6.f},
                                             {0, 0, 1}};
constexpr float kOutputMix[kOutputs][kMixed] = {
    {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
// With fewer channels or filters, mixing costs what it saves.
constexpr int64_t kFewestChannels = 24;
// A larger element might overflow on the way. A NaN or an infinity would spread to rows that do not see it.
constexpr float kLargestElement = 1e12f;
constexpr int64_t kElementsInItem = 1 << 14;

bool is_moderate(const Tensor& tensor, const Tiles& tiles, const Executor& executor) {
  const int64_t count = tensor.shape.count();
  std::atomic<bool> moderate = true;
  for_each_item(executor, lanes_for_elements(executor, count / 8), ceil_div(count, kElementsInItem),
                [&](int, int64_t item) {
                  const Range own = piece(count, kElementsInItem, item);
                  if (!(tiles.largest_magnitude(advance(tensor.data, tensor.dtype, own.begin), tensor.dtype,
                                                own.size()) <= kLargestElement))
                    moderate = false;
                });
  return moderate;
}

class Winograd {
 public:
  Winograd(const ConvArgs& args, const Tiles& tiles, const Executor& executor)
      : args_(args),
        tiles_(tiles),
        executor_(executor),
        bands_(ceil_div(args.y_shape[-2], kOutputs)),
        plan_(args.x.shape.with(-2, bands_), args.w.shape.with(-2, 1), flat_settings(args)),
        filters_(args.w.shape[0]),
        k_(std::ssize(plan_.row_starts)),
        weights_(kMixed, filters_ * k_),
        staged_(kMixed, plan_.staged_elements + kLanes),
        wide_(kMixed, filters_ * plan_.positions) {
    mix_filters();
    // Each image overwrites the same places, so the padding stays.
    for_each_item(executor, lanes_for_elements(executor, plan_.staged_elements), kMixed, [&](int, int64_t i) {
      std::fill_n(staged_[static_cast<int>(i)], plan_.staged_elements + kLanes, 0.0f);
    });
  }

  void run(int64_t image, const ProductKernel& kernel) const {
    mix_inputs(advance(args_.x.data, args_.x.dtype, image * args_.x.shape.count(1, args_.x.shape.rank())));
    ProductArgs products;
    products.y_type = DType::kFloat32;
    Operand patches[kMixed];
    for (int i = 0; i < kMixed; ++i) {
      patches[i] = plan_.patches(staged_[i], DType::kFloat32);
      Product product;
      product.term = {Stack("w", {DType::kFloat32, {filters_, k_}, weights_[i]}, {}).first, &patches[i]};
      product.y = wide_[i];
      product.ldy = plan_.positions;
      products.add(product);
    }
    kernel.run(products, executor_);
    mix_outputs(advance(args_.y, args_.x.dtype, image * args_.y_shape.count(1, args_.y_shape.rank())));
  }

 private:
  static ConvSettings flat_settings(const ConvArgs& args) {
    ConvSettings flat = args.settings;
    flat.pads[flat.strides.size() - 2] = flat.pads.end()[-2] = 0;
    return flat;
  }

  // Calls use(plane, place) for each plane of height and width. The box's axes run from the width outwards.
  template <class Use>
  void for_each_plane(const Box& box, int64_t Box::Axis::* stride, int64_t start, Use use) const {
    const Box::Axis &channels = box.axes.back(),
                    depth = box.axes.size() > 3 ? box.axes[2] : Box::Axis{1, 0, 0};
    const int64_t planes = channels.size * depth.size;
    for_each_item(
        executor_, lanes_for_elements(executor_, planes * bands_ * box.axes[0].size * kMixed), planes,
        [&](int, int64_t plane) {
          use(plane, start + plane / depth.size * (channels.*stride) + plane % depth.size * (depth.*stride));
        });
  }

  void mix_filters() const {
    const int64_t width = args_.w.shape[-1];
    const int lanes = lanes_for_elements(executor_, kMixed * filters_ * k_);
    const LaneBuffer<float> scratch(lanes, 2 * kTaps * k_);
    for_each_item(executor_, lanes, filters_, [&](int lane, int64_t filter) {
      float *stored = scratch[lane], *rows = stored + kTaps * k_;
      tiles_.convert(advance(args_.w.data, args_.w.dtype, filter * kTaps * k_), args_.w.dtype, stored,
                     DType::kFloat32, kTaps * k_);
      for (int64_t first = 0; first < k_; first += width, stored += kTaps * width) {
        for (int64_t j = 0; j < width; ++j) {
          for (int tap = 0; tap < kTaps; ++tap) rows[tap * k_ + first + j] = stored[tap * width + j];
        }
      }
      RowMix mix = {kFilterMix[0], kTaps, kMixed, k_, DType::kFloat32, DType::kFloat32};
      for (int tap = 0; tap < kTaps; ++tap) mix.from[tap] = rows + tap * k_;
      for (int i = 0; i < kMixed; ++i) mix.to[i] = weights_[i] + filter * k_;
      tiles_.mix_rows(mix);
    });
  }

  void mix_inputs(const void* x) const {
    const int64_t height = args_.x.shape[-2], width = args_.x.shape[-1];
    const int64_t above = args_.settings.pads[args_.settings.strides.size() - 2];
    const MoveArgs stage = plan_.stage(nullptr, nullptr, sizeof(float));
    const Box& box = stage.boxes.at(0);
    for_each_plane(box, &Box::Axis::to_stride, box.to_start, [&](int64_t plane, int64_t place) {
      RowMix mix = {kInputMix[0], kMixed, kMixed, width, args_.x.dtype, DType::kFloat32};
      for (int64_t band = 0; band < bands_; ++band) {
        for (int i = 0; i < kMixed; ++i) {
          const int64_t row = band * kOutputs + i - above;
          mix.from[i] =
              row < 0 || row >= height ? nullptr : advance(x, args_.x.dtype, (plane * height + row) * width);
          mix.to[i] = staged_[i] + place + band * box.axes[1].to_stride;
        }
        tiles_.mix_rows(mix);
      }
    });
  }

  void mix_outputs(void* y) const {
    const int64_t height = args_.y_shape[-2], width = args_.y_shape[-1];
    const int64_t depth = args_.y_shape.count(2, args_.y_shape.rank() - 2);
    const MoveArgs unstage = plan_.unstage(nullptr, nullptr, sizeof(float));
    const Box& box = unstage.boxes.at(0);
    for_each_plane(box, &Box::Axis::from_stride, 0, [&](int64_t plane, int64_t place) {
      RowMix mix = {kOutputMix[0], kMixed, 0, width, DType::kFloat32, args_.x.dtype};
      mix.bias = args_.bias ? args_.bias[plane / depth] : 0;
      for (int64_t band = 0; band < bands_; ++band) {
        mix.outputs = static_cast<int>(piece(height, kOutputs, band).size());
        for (int i = 0; i < kMixed; ++i) mix.from[i] = wide_[i] + place + band * box.axes[1].from_stride;
        for (int i = 0; i < mix.outputs; ++i)
          mix.to[i] = advance(y, args_.x.dtype, (plane * height + band * kOutputs + i) * width);
        tiles_.mix_rows(mix);
      }
    });
  }

  const ConvArgs& args_;
  const Tiles& tiles_;
  const Executor& executor_;
  const int64_t bands_;  // of four output rows
  const ConvPlan plan_;
  const int64_t filters_, k_;
  const LaneBuffer<float> weights_, staged_, wide_;
};

}  // namespace

bool convolve_by_winograd(const ConvArgs& args, const ProductKernel& kernel, const Tiles& tiles,
                          const Executor& executor) {
  const Shape &x = args.x.shape, &w = args.w.shape;
  // The mixing loses about five bits of fp32, which only a result of 16 bits can spare.
  const bool suits = args.x.dtype != DType::kFloat32 && w[-2] == kTaps &&
                     args.settings.dilations.end()[-2] == 1 && std::ranges::max(args.settings.strides) == 1 &&
                     std::min(w[0], w[1]) >= kFewestChannels && args.y_shape[-2] >= 2 * kOutputs &&
                     std::min(x[-1], args.y_shape[-1]) >= kLanes && x.count() > 0;
  if (!suits || !is_moderate(args.x, tiles, executor) || !is_moderate(args.w, tiles, executor)) return false;
  const Winograd winograd(args, tiles, executor);
  for (int64_t image = 0; image < x[0]; ++image) winograd.run(image, kernel);
  return true;
}

}  // namespace catlass::cpu
