#include "ops/stack.h"

#include "ops/weight.h"

namespace catlass {
namespace {

// Each matrix takes some bookkeeping, even an empty one.
constexpr int64_t kMaxMatrices = 1 << 22;

void check_batch(const char* name, const Shape& batch) {
  if (batch.count() > kMaxMatrices)
    fail(name, " has ", batch.count(), " matrices, and the limit is ", kMaxMatrices);
}

// A size that padding to `unit` may have hidden.
int64_t logical_size(const char* name, const char* axis, int64_t stored, int64_t asked, int64_t unit,
                     bool part) {
  if (stored > kMaxMatrixSide) fail(name, " has ", stored, " ", axis, ", and the limit is ", kMaxMatrixSide);
  if (asked == -1) return stored;
  if (asked < 0 || asked > stored || (!part && round_up(asked, unit) != stored))
    fail("the attributes give ", name, " ", asked, " ", axis, ", but it stores ", stored);
  return asked;
}

Shape joined(Shape front, std::initializer_list<int64_t> back) {
  for (const int64_t size : back) front.append(size);
  return front;
}

// Which matrix of a stack serves matrix `index` of the output.
int64_t serving(const Shape& stack, const Shape& output, int64_t index) {
  int64_t found = 0, stride = 1;
  for (int axis = -1; axis >= -stack.rank(); stride *= stack[axis], index /= output[axis], --axis)
    found += index % output[axis] / (output[axis] / stack[axis]) * stride;
  return found;
}

Shape output_batch(const Stack& a, const Stack& b) {
  Shape batch;
  for (int axis = -std::max(a.batch.rank(), b.batch.rank()); axis < 0; ++axis) {
    const auto size = [axis](const Stack& stack) {
      return axis >= -stack.batch.rank() ? stack.batch[axis] : 1;
    };
    const int64_t low = std::min(size(a), size(b)), high = std::max(size(a), size(b));
    if (low == 0 ? high > 1 : high % low != 0) {
      fail(a.name, " has the batch axes ", a.batch, " and ", b.name, " ", b.batch,
           ", but on each axis one size must divide the other");
    }
    batch.append(low == 0 ? 0 : high);
  }
  check_batch("the output", batch);
  return batch;
}

// The sizes of the batch axes of a tensor, and the elements between neighbours on each.
std::pair<Shape, Shape> batch_axes(const Shape& shape, int rows_at, int matrix_axes, int64_t in_item) {
  Shape sizes, strides;
  for (int axis = 0; axis <= shape.rank() - matrix_axes; ++axis) {
    if (axis == rows_at) continue;
    sizes.append(shape[axis]);
    strides.append(shape.count(axis + 1, shape.rank()) * in_item);
  }
  return {sizes, strides};
}

int64_t start_of(const Shape& sizes, const Shape& strides, int64_t index) {
  int64_t start = 0;
  for (int axis = sizes.rank() - 1; axis >= 0; index /= sizes[axis--])
    start += index % sizes[axis] * strides[axis];
  return start;
}

}  // namespace

int row_axis(BatchLayout layout, int rank) {
  return rank != 5 || layout == BatchLayout::kNormal ? rank - 2 : layout == BatchLayout::kBsngd ? 1 : 0;
}

Stack::Stack(const char* name, const Tensor& tensor, const StackForm& form) : name(name) {
  const Shape& shape = tensor.shape;
  first.data = tensor.data;
  first.k_first = form.k_first;
  first.type = tensor.dtype == DType::kUint8 ? form.packed_type : tensor.dtype;
  if (first.type == DType::kNone || (form.packed_type != DType::kNone && form.packed_type != first.type))
    fail(name, " is ", tensor.dtype, ", but packed data must be uint8, with its type attribute set");
  const int64_t in_item = bits_of(first.type) == 4 ? 2 : 1;
  const bool tiled = form.format != Layout::kNd;
  const int axes = tiled ? 4 : 2;
  if (shape.rank() < axes) fail(name, " has shape ", shape, ", but needs at least ", axes, " axes");
  if (form.batch_layout != BatchLayout::kNormal && shape.rank() != axes && (tiled || shape.rank() != 5))
    fail(name, " has shape ", shape, ", but this batch_layout needs one matrix, or 5 axes in the nd format");

  const int rows_at = tiled ? shape.rank() - 4 : row_axis(form.batch_layout, shape.rank());
  std::tie(batch, strides_) = batch_axes(shape, rows_at, axes, in_item);
  check_batch(name, batch);
  int64_t rows = shape[rows_at], columns = checked_product(shape[-1], in_item);
  first.row_stride = shape.count(rows_at + 1, shape.rank()) * in_item;
  if (tiled) {
    first.run = first.row_stride = nz_run(form.format, bits_of(first.type));
    if (shape[-2] != kNzRows || columns != first.run) {
      fail(name, " has shape ", shape, ", but in this format its last axes must be ",
           Shape{kNzRows, first.run / in_item});
    }
    rows = checked_product(shape[-3], kNzRows);
    columns = checked_product(shape[-4], first.run);
    first.run_stride = checked_product(rows, first.run);
  }
  rows = logical_size(name, "rows", rows, form.k_first ? form.k : form.lines, tiled ? kNzRows : 1,
                      form.leading_part);
  columns = logical_size(name, "columns", columns, form.k_first ? form.lines : form.k,
                         tiled ? first.run : in_item, form.leading_part);
  first.lines = form.k_first ? columns : rows;
  first.k = form.k_first ? rows : columns;
}

void Stack::add_mx_scales(const Tensor& fine, const Tensor& coarse) {
  const int64_t lines = first.lines, pairs = ceil_div(first.k, 2 * kMxBlock);
  const Shape fine_shape =
      first.k_first ? joined(batch, {pairs, lines, 2}) : joined(batch, {lines, pairs, 2});
  const Shape coarse_shape = joined(batch, {lines, ceil_div(first.k, kMxCoarseBlock)});
  if (fine.shape != fine_shape) fail(name, "_scale has shape ", fine.shape, ", but needs ", fine_shape);
  if (coarse && coarse.shape != coarse_shape)
    fail(name, "_scale0 has shape ", coarse.shape, ", but needs ", coarse_shape);
  first.fine_scales = static_cast<const uint8_t*>(fine.data);
  first.fine_line_stride = first.k_first ? 2 : 2 * pairs;
  first.fine_pair_stride = first.k_first ? 2 * lines : 2;
  first.coarse_scales = static_cast<const float*>(coarse.data);
}

Operand Stack::matrix(int64_t index) const {
  Operand found = first;
  found.start = start_of(batch, strides_, index);
  if (found.fine_scales) found.fine_scales += index * first.lines * 2 * ceil_div(first.k, 2 * kMxBlock);
  if (found.coarse_scales) found.coarse_scales += index * first.lines * ceil_div(first.k, kMxCoarseBlock);
  return found;
}

void Stack::require_matrix() const {
  if (batch.rank() > 0) fail(name, " has the leading axes ", batch, ", but must be one matrix");
}

std::vector<Range> read_groups(const Tensor& list, bool holds_counts, int64_t axis_size) {
  if (list.shape.rank() != 1) fail("group_list has shape ", list.shape, ", but needs [G]");
  std::vector<Range> groups;
  for (int64_t group = 0, begin = 0; group < list.shape[0]; ++group) {
    const int64_t value = static_cast<const int64_t*>(list.data)[group];
    const int64_t lowest = holds_counts ? 0 : begin, highest = holds_counts ? axis_size - begin : axis_size;
    if (value < lowest || value > highest) {
      fail("group_list[", group, "] is ", value, ", but must be from ", lowest, " to ", highest,
           ": the axis has ", axis_size, " entries, and earlier groups take ", begin);
    }
    groups.push_back({begin, holds_counts ? begin + value : value});
    begin = groups.back().end;
  }
  return groups;
}

Pairing::Pairing(const Stack& a, const Stack& b, const std::optional<Grouping>& grouping,
                 BatchLayout layout) {
  const int64_t m = a.first.lines, n = b.first.lines, k = a.first.k;
  if (b.first.k != k) fail(a.name, " has K=", k, ", but ", b.name, " has K=", b.first.k);
  ldy = n;
  if (grouping) {
    const int64_t count = std::ssize(grouping->groups);
    a.require_matrix();
    if (grouping->along_k) b.require_matrix();
    if (!grouping->along_k && b.batch != Shape{count})
      fail("group_list has ", count, " groups, but the leading axes of ", b.name, " are ", b.batch);
    y_shape = grouping->along_k ? Shape{count, m, n} : Shape{m, n};
    unwritten = {grouping->along_k ? y_shape.count()
                 : count           ? grouping->groups.back().end * n
                                   : 0,
                 y_shape.count()};
    for (int64_t group = 0; group < count; ++group) {
      const Range own = grouping->groups[group];
      pairs.push_back(grouping->along_k ? Pair{0, 0, group, {0, m}, own, group * m * n}
                                        : Pair{0, group, group, own, {0, k}, own.begin * n});
    }
    return;
  }
  const Shape batch = output_batch(a, b);
  const int rows_at = row_axis(layout, batch.rank() + 2);
  for (int axis = 0; axis <= batch.rank(); ++axis)
    y_shape.append(axis == rows_at ? m : batch[axis - (axis > rows_at)]);
  y_shape.append(n);
  ldy = y_shape.count(rows_at + 1, y_shape.rank());
  const Shape strides = batch_axes(y_shape, rows_at, 2, 1).second;
  for (int64_t index = 0, count = y_shape.count() ? batch.count() : 0; index < count; ++index) {
    pairs.push_back({serving(a.batch, batch, index),
                     serving(b.batch, batch, index),
                     0,
                     {0, m},
                     {0, k},
                     start_of(batch, strides, index)});
  }
}

}  // namespace catlass
