#include "cpu/block/chains.h"

#include "cpu/block/mx_blocks.h"
#include "cpu/block/prefetch.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 8;

}  // namespace

void run_chain(const FloatBlocks& grid, const GatedQuantize& chain, const Tiles& tiles,
               const Executor& executor) {
  const int64_t width = chain.width, strips = width / kStrip;
  const int lanes = lanes_for(executor, grid.work, kProductWorkForLane);
  const LaneBuffer<float> memory(lanes, 2 * grid.sum_floats + grid.scratch_floats);
  // The blocks of some rows follow each other: first those of the gates, and then as many of the rest.
  for_each_item(executor, lanes, grid.blocks / 2, [&](int lane, int64_t item) {
    const int64_t first = item / strips * 2 * strips + item % strips;
    float *gates = memory[lane], *ups = gates + grid.sum_floats;
    grid.multiply(first, {0, grid.steps}, gates, ups + grid.sum_floats);
    grid.multiply(first + strips, {0, grid.steps}, ups, ups + grid.sum_floats);
    const auto& [index, rows, columns] = grid.block(first);
    const Product& product = grid.product(index);
    for (int64_t done = 0; done < rows.size(); done += kRowsAtOnce) {
      const int64_t height = std::min(kRowsAtOnce, rows.size() - done);
      alignas(kCacheLine) float rounded[kRowsAtOnce * kStrip], values[kRowsAtOnce * kStrip];
      tiles.epilogue({.rows = height,
                      .columns = kStrip,
                      .z = gates + done * kStrip,
                      .up = ups + done * kStrip,
                      .ldz = kStrip,
                      .bias = product.bias ? product.bias + columns.begin : nullptr,
                      .up_bias = product.bias ? product.bias + width + columns.begin : nullptr,
                      .activation = Activation::kSilu,
                      .y = rounded,
                      .y_type = chain.rounding,
                      .ldy = kStrip});
      tiles.convert(rounded, chain.rounding, values, DType::kFloat32, height * kStrip);
      for (int64_t i = 0; i < height; ++i) {
        const int64_t place = (product.first_row + rows.begin + done + i) * width + columns.begin;
        quantize_mx(values + i * kStrip, kStrip, chain.element, tiles,
                    chain.codes + place * bits_of(chain.element) / 8, chain.scales + place / kMxBlock);
      }
    }
  });
}

void run_chain(const FloatBlocks& grid, const Routed& chain, const Tiles& tiles, const Executor& executor) {
  const RoutingArgs& routing = chain.routing;
  const int64_t strips = ceil_div(routing.width(), kStrip);
  const int lanes = lanes_for(executor, grid.work, kProductWorkForLane);
  const LaneBuffer<float> memory(lanes, grid.sum_floats + grid.scratch_floats);
  // A lane takes some strips for all rows in order, so no two add to the same place, and the bits never vary.
  const int64_t together = std::clamp<int64_t>(strips / (4 * lanes), 1, 4);
  for_each_item(executor, lanes, ceil_div(strips, together), [&](int lane, int64_t item) {
    float* sums = memory[lane];
    for (int64_t first = 0; first < grid.blocks; first += strips) {
      for (Range own = piece(strips, together, item); !own.empty(); ++own.begin) {
        grid.multiply(first + own.begin, {0, grid.steps}, sums, sums + grid.sum_floats);
        const auto& [index, rows, columns] = grid.block(first + own.begin);
        const Product& product = grid.product(index);
        const int64_t top = product.first_row + rows.begin;
        const auto target = [&](int64_t i) {
          return routing.y + routing.target(top + i) * routing.width() + columns.begin;
        };
        for (int64_t i = 0; i < rows.size(); ++i) {
          float* z = sums + i * kStrip;
          if (i + kRowsAtOnce < rows.size())
            prefetch(target(i + kRowsAtOnce), columns.size() * sizeof(float));
          for (int64_t j = 0; product.bias && j < columns.size(); ++j)
            z[j] += product.bias[columns.begin + j];
          tiles.add_scaled_row(z, DType::kFloat32, routing.weight(top + i), columns.size(), target(i));
        }
      }
    }
  });
}

}  // namespace catlass::cpu
