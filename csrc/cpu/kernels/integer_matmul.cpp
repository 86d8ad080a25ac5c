// The exact integer kernel. The tile multiplies signed activations by unsigned codes, so either side may be
// moved by 128 together with its zero point, which the epilogue takes out.
#include <cstring>

#include "cpu/block/activations.h"
#include "cpu/block/panels.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/grid.h"
#include "cpu/schedule/parallel.h"
#include "registry/kernels.h"

namespace catlass {
namespace cpu {
namespace {

struct IntegerPanels final : PackedWeight {
  IntegerPanels(const WeightView& weight, Lifetime lifetime)
      : PackedWeight(weight.n, weight.k),
        panels(std::static_pointer_cast<const Panels>(pack_panels(weight, lifetime))),
        column_sums(weight.n) {
    for (int64_t i = 0; i < k; ++i) {
      for (int64_t column = 0; column < n; ++column) column_sums[column] += weight.values.code(column, i);
    }
  }

  int64_t bytes() const override { return panels->bytes() + 4 * n; }

  std::shared_ptr<const Panels> panels;
  std::vector<uint32_t> column_sums;
};

// What the epilogue needs for each column of a strip.
struct Columns {
  Columns(const IntegerArgs& args, Range columns) {
    const auto& weight = static_cast<const IntegerPanels&>(*args.b);
    const auto spread = [&](const Tensor& tensor, float missing, float* to) {
      if (tensor && tensor.shape.count() > 1) {
        std::copy_n(static_cast<const float*>(tensor.data) + columns.begin, columns.size(), to);
      } else {
        std::fill_n(to, columns.size(), scale_at(tensor, 0, missing));
      }
    };
    spread(args.b_scale, 1, scales);
    spread(args.bias, 0, bias);
    const float a_scale = scale_at(args.a_scale, 0);
    for (float& scale : scales) scale *= a_scale;
    static constexpr uint8_t kZero = 0;
    const uint8_t* stored = args.b_zero ? static_cast<const uint8_t*>(args.b_zero.data) : &kZero;
    const uint8_t flip = args.b_type == DType::kInt8 ? 0x80 : 0;
    const int64_t stride = args.b_zero && args.b_zero.shape.count() > 1;
    for (int64_t j = 0; j < columns.size(); ++j) {
      zeros[j] = stored[(columns.begin + j) * stride] ^ flip;
      sums[j] = weight.column_sums[columns.begin + j] - static_cast<uint32_t>(weight.k) * zeros[j];
    }
  }

  uint32_t zeros[kStrip] = {}, sums[kStrip] = {};
  float scales[kStrip] = {}, bias[kStrip];
};

class IntegerMatmul final : public IntegerKernel {
 public:
  explicit IntegerMatmul(const Options& options) : tiles_(tiles_for(options.isa)) {}

  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override {
    return std::make_shared<IntegerPanels>(weight, lifetime);
  }

  void run(const IntegerArgs& args, const Executor& executor) const override {
    const Panels& weight = *static_cast<const IntegerPanels&>(*args.b).panels;
    const int64_t rows = args.a.shape.rows(), n = weight.n, k = weight.k;
    const uint8_t flip = args.a.dtype == DType::kUint8 ? 0x80 : 0;
    const ExactRows a(rows, k, k, tiles_.exact);
    for_each_item(executor, lanes_for_elements(executor, rows * k / 16), ceil_div(rows, kLanes),
                  [&](int, int64_t item) {
                    for (Range own = piece(rows, kLanes, item); !own.empty(); ++own.begin)
                      a.set(own.begin, advance(args.a.data, args.a.dtype, own.begin * k), flip);
                  });

    const bool one_zero = !args.a_zero || args.a_zero.shape.count() == 1;
    const int first_zero = zero_point_at(args.a_zero, 0);
    const int64_t strips = ceil_div(n, kStrip),
                  row_blocks = ceil_div(
                      rows, std::clamp<int64_t>(kBlockBytes / (4 * a.stride), kMinBlockRows, kMaxBlockRows));
    const int64_t block_rows = round_up(ceil_div(rows, row_blocks), tiles_.exact.rows);
    const int lanes =
        lanes_for(executor, static_cast<double>(rows + 16) * static_cast<double>(n * k), kProductWorkForLane);
    const LaneBuffer<int32_t> sums(lanes, block_rows * kStrip);
    for_each_item(executor, lanes, row_blocks * strips, [&](int lane, int64_t item) {
      const Range block = piece(rows, block_rows, item / strips), columns = piece(n, kStrip, item % strips);
      const Columns strip(args, columns);
      a.multiply(block, {0, k}, weight.exact({columns.begin / kLanes, ceil_div(columns.end, kLanes)}, 0),
                 sums[lane], false);
      // A few rows at a time, so that storing some overlaps with scaling the next.
      constexpr int kRows = 4;
      alignas(kCacheLine) float z[kRows * kStrip];
      for (int64_t first = block.begin; first < block.end; first += kRows) {
        const Range band = block.intersect({first, first + kRows});
        for (int64_t row = band.begin; row < band.end; ++row) {
          float* out = z + (row - first) * kStrip;
          // Rows of Y lie too far apart for the hardware to fetch them ahead.
          for (int64_t j = columns.begin; j < columns.end && row + 2 * kRows < rows; j += kLanes)
            __builtin_prefetch(static_cast<float*>(args.y) + (row + 2 * kRows) * n + j, 1);
          tiles_.scale_integers({.columns = round_up(columns.size(), kLanes),
                                 .sums = sums[lane] + (row - block.begin) * kStrip,
                                 .excess = 0,
                                 .b_scale = args.b_scale ? strip.scales : nullptr,
                                 .a_scale = 1,
                                 .out = out,
                                 .accumulate = false,
                                 .b_zero = strip.zeros,
                                 .column_sums = strip.sums,
                                 .row_sum = a.sum(row, {0, k}),
                                 .a_zero = static_cast<uint32_t>(
                                     (one_zero ? first_zero : zero_point_at(args.a_zero, row)) - flip)});
          if (!args.b_scale)
            std::memcpy(static_cast<int32_t*>(args.y) + row * n + columns.begin, out, 4 * columns.size());
        }
        if (!args.b_scale) continue;
        tiles_.epilogue({.rows = band.size(),
                         .columns = columns.size(),
                         .z = z,
                         .ldz = kStrip,
                         .bias = strip.bias,
                         .y = static_cast<float*>(args.y) + first * n + columns.begin,
                         .y_type = DType::kFloat32,
                         .ldy = n});
      }
    });
  }

 private:
  const Tiles& tiles_;
};

}  // namespace
}  // namespace cpu

template <>
const KernelList<IntegerKernel>& kernels() {
  static const KernelList<IntegerKernel> list = {
      {{"basic", "exact 32-bit sums; each thread owns blocks of rows and columns"},
       make_kernel<cpu::IntegerMatmul>},
      {kReference, make_reference_integer}};
  return list;
}

}  // namespace catlass
