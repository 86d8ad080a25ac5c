#include "ops/layout.h"

#include "ops/weight.h"

namespace catlass {

int64_t nz_run(Layout layout, int bits) {
  if (layout == Layout::kNz32 && bits != 4)
    fail("the format nz32 is for 4-bit elements, but these have ", bits);
  return layout == Layout::kNz32 ? 32 : 256 / bits;
}

TiledLayout::TiledLayout(Layout layout, const Shape& logical, int bits)
    : plain(logical), element_bytes_(ceil_div(bits, 8)) {
  const bool is_nz = layout == Layout::kNz || layout == Layout::kNz32;
  const int rank = layout == Layout::kNc1hwc0 || layout == Layout::kFilter2d ? 4 : 5;
  const char* name = kLayoutNames[static_cast<int>(layout)];
  if (is_nz ? logical.rank() < 2 : logical.rank() != rank)
    fail("the shape is ", logical, ", but ", name, " needs ", is_nz ? "at least 2" : concat(rank), " axes");
  for (const int64_t size : logical) {
    if (size < 0 || size > kMaxMatrixSide)
      fail("the shape is ", logical, ", but sizes go from 0 to ", kMaxMatrixSide);
  }
  if (is_nz) {
    const int64_t in_item = bits == 4 ? 2 : 1, run = nz_run(layout, bits) / in_item;
    const int64_t rows = logical[-2], columns = ceil_div(logical[-1], in_item);
    plain = logical.with(-1, columns);
    tiled = logical.with(-2, ceil_div(columns, run)).with(-1, ceil_div(rows, kNzRows));
    tiled.append(kNzRows);
    tiled.append(run);
    add_axis(plain.count(0, plain.rank() - 2), rows * columns, tiled.count(tiled.rank() - 4, tiled.rank()));
    add_axis(rows, columns, run);
    add_axis(columns, 1, 1, run, round_up(rows, kNzRows) * run);
    return;
  }
  if (bits == 4) fail(name, " is not defined for 4-bit elements");
  const int64_t outer = logical[0], channels = logical[1], runs = ceil_div(channels, kChannelRun);
  const int64_t depth = rank == 5 ? logical[2] : 1, area = logical[-2] * logical[-1];
  const bool is_filter = layout == Layout::kFilter2d || layout == Layout::kFilter3d;
  // What lies between the positions and a run of channels: a filter's output channels, or nothing.
  const int64_t inner = !is_filter ? 1 : rank == 5 ? round_up(outer, kChannelRun) : outer;
  if (layout == Layout::kNc1hwc0) tiled = {outer, runs, logical[2], logical[3], kChannelRun};
  if (layout == Layout::kNdc1hwc0) tiled = {outer, depth, runs, logical[3], logical[4], kChannelRun};
  if (layout == Layout::kFilter2d) tiled = {runs, logical[2], logical[3], outer, kChannelRun};
  if (layout == Layout::kFilter3d)
    tiled = {checked_product(depth * runs, area), inner / kChannelRun, kChannelRun, kChannelRun};
  const int64_t plane = checked_product(area, inner * kChannelRun), slice = checked_product(runs, plane);
  add_axis(outer, plain.count(1, rank), is_filter ? kChannelRun : checked_product(depth, slice));
  add_axis(channels, plain.count(2, rank), 1, kChannelRun, plane);
  add_axis(depth, area, slice);
  add_axis(area, 1, inner * kChannelRun);
}

void TiledLayout::add_axis(int64_t size, int64_t plain_stride, int64_t stride, int64_t run,
                           int64_t run_stride) {
  std::vector<Box> split;
  const int64_t runs = run ? size / run : 0, rest = size - runs * run;
  for (const Box& box : boxes_) {
    if (runs > 0) {
      Box& whole = split.emplace_back(box);
      whole.axes.push_back({runs, checked_product(run, plain_stride), run_stride});
      whole.axes.push_back({run, plain_stride, stride});
    }
    if (rest > 0) {
      Box& tail = split.emplace_back(box);
      tail.axes.push_back({rest, plain_stride, stride});
      tail.from_start += checked_product(runs * run, plain_stride);
      tail.to_start += checked_product(runs, run_stride);
    }
  }
  boxes_ = std::move(split);
}

MoveArgs TiledLayout::to_tiled(const void* plain_data, void* tiled_data) const {
  return {plain_data, tiled_data, element_bytes_, boxes_, tiled.count() > plain.count() ? tiled.count() : 0};
}

MoveArgs TiledLayout::to_plain(const void* tiled_data, void* plain_data) const {
  MoveArgs args = {tiled_data, plain_data, element_bytes_, boxes_};
  for (Box& box : args.boxes) {
    std::swap(box.from_start, box.to_start);
    for (Box::Axis& axis : box.axes) std::swap(axis.from_stride, axis.to_stride);
  }
  return args;
}

}  // namespace catlass
