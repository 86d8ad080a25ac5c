#include "ops/conv.h"

#include "ops/weight.h"

namespace catlass {
namespace {

std::vector<int64_t> completed(const char* name, const std::vector<int64_t>& given, size_t count,
                               int64_t lowest) {
  if (given.empty()) return std::vector<int64_t>(count, lowest);
  if (given.size() != count || std::ranges::min(given) < lowest || std::ranges::max(given) > kMaxMatrixSide)
    fail("attribute ", name, " is [", join(given), "], but needs ", count, " numbers from ", lowest, " to ",
         kMaxMatrixSide);
  return given;
}

}  // namespace

ConvSettings ConvSettings::for_axes(size_t count) const {
  return {completed("strides", strides, count, 1), completed("dilations", dilations, count, 1),
          completed("pads", pads, 2 * count, 0)};
}

int64_t ConvSettings::output_size(size_t axis, int64_t input, int64_t kernel) const {
  if (input < 0 || kernel < 0) return -1;
  if (std::max(input, kernel) > kMaxMatrixSide)
    fail("a spatial size is over ", kMaxMatrixSide, ", which is the limit");
  const int64_t padded = input + pads[axis] + pads[strides.size() + axis],
                reach = dilations[axis] * (kernel - 1) + 1;
  if (kernel < 1 || reach > padded)
    fail("on spatial axis ", axis, " the kernel spans ", reach,
         ", but must span from 1 to the padded input's ", padded);
  return (padded - reach) / strides[axis] + 1;
}

ConvPlan::ConvPlan(const Shape& x, const Shape& w, const ConvSettings& given) {
  if (x.rank() < 4 || x.rank() > 5 || w.rank() != x.rank() || w[1] != x[1])
    fail("x has shape ", x, " and w ", w,
         ", but they need [N, C, 2 or 3 sizes] and [Cout, C, as many sizes]");
  const ConvSettings settings = given.for_axes(x.rank() - 2);
  y = x.with(1, w[0]);
  Shape staged = x;  // of one channel and one remainder on each axis
  for (int axis = 2; axis < x.rank(); ++axis) {
    y = y.with(axis, settings.output_size(axis - 2, x[axis], w[axis]));
    const int64_t stride = settings.strides[axis - 2], reach = settings.dilations[axis - 2] * (w[axis] - 1);
    // The zeros after one row can be those before the next.
    const int64_t shared =
        stride > 1 ? 0 : std::min({settings.pads[axis - 2], settings.pads[x.rank() + axis - 4], reach});
    staged = staged.with(axis, y[axis] + reach / stride - shared);
  }

  // From the last axis to the first, each multiplies the taps and the planes that those read.
  std::vector<int64_t> tap_starts = {0};
  stage_boxes_ = {Box{}};
  int64_t span = staged.count(2, x.rank());
  positions = 1;
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const int64_t stride = settings.strides[axis - 2], pad = settings.pads[axis - 2],
                  step = staged.count(axis + 1, x.rank());
    std::vector<int64_t> remainders, starts;
    for (int64_t tap = 0; tap < w[axis]; ++tap) {
      const int64_t reach = tap * settings.dilations[axis - 2];
      const int64_t plane = std::ranges::find(remainders, reach % stride) - remainders.begin();
      if (plane == std::ssize(remainders)) remainders.push_back(reach % stride);
      for (const int64_t start : tap_starts)
        starts.push_back(checked_product(plane, span) + reach / stride * step + start);
    }
    std::vector<Box> boxes;
    for (int64_t plane = 0; plane < std::ssize(remainders); ++plane) {
      // Staged coordinate i holds input coordinate i * stride + shift.
      const int64_t shift = remainders[plane] - pad, input_step = x.count(axis + 1, x.rank());
      const Range real = {ceil_div(std::max<int64_t>(-shift, 0), stride),
                          std::min(staged[axis], ceil_div(std::max<int64_t>(x[axis] - shift, 0), stride))};
      for (size_t index = 0; !real.empty() && index < stage_boxes_.size(); ++index) {
        Box& box = boxes.emplace_back(stage_boxes_[index]);
        box.axes.push_back({real.size(), checked_product(stride, input_step), step});
        box.from_start += (real.begin * stride + shift) * input_step;
        box.to_start += plane * span + real.begin * step;
      }
    }
    tap_starts = std::move(starts);
    stage_boxes_ = std::move(boxes);
    span = checked_product(span, std::ssize(remainders));
    positions += (y[axis] - 1) * step;
    output_box_.axes.push_back({y[axis], step, y.count(axis + 1, y.rank())});
  }
  for (Box& box : stage_boxes_) box.axes.push_back({x[1], x.count(2, x.rank()), span});
  output_box_.axes.push_back({w[0], positions, y.count(2, y.rank())});
  for (int64_t channel = 0; channel < x[1]; ++channel) {
    for (const int64_t start : tap_starts) row_starts.push_back(channel * span + start);
  }
  // The last rows read shared zeros past the last channel.
  staged_elements = std::max(checked_product(span, x[1]),
                             row_starts.empty() ? 0 : std::ranges::max(row_starts) + positions);
}

MoveArgs ConvPlan::stage(const void* x, void* staged, int64_t element_bytes) const {
  return {x, staged, element_bytes, stage_boxes_, staged_elements};
}

Operand ConvPlan::patches(const void* staged, DType type) const {
  Operand b;
  b.data = staged;
  b.type = type;
  b.k_first = b.has_slack = true;
  b.row_starts = row_starts.data();
  b.lines = positions;
  b.k = std::ssize(row_starts);
  return b;
}

MoveArgs ConvPlan::unstage(const void* wide, void* output, int64_t element_bytes) const {
  return {wide, output, element_bytes, {output_box_}};
}

}  // namespace catlass
