// Copies boxes of elements.
#include <cstring>

#include "cpu/block/prefetch.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

using Axis = Box::Axis;

constexpr int64_t kElementsInItem = 4096;
constexpr size_t kRunBytes = 32;  // of the NZ layout
constexpr int64_t kRunsAcross = 8, kRunsDown = 512, kRunsTogether = 8;
constexpr int64_t kSquareSide = 48;

// Where step `index` of some nested loops reads and writes.
std::pair<int64_t, int64_t> locate(const Box& box, std::span<const Axis> axes, int64_t index) {
  int64_t from = box.from_start, to = box.to_start;
  for (auto axis = axes.rbegin(); axis != axes.rend(); index /= axis->size, ++axis) {
    from += index % axis->size * axis->from_stride;
    to += index % axis->size * axis->to_stride;
  }
  return {from, to};
}

int64_t count_of(std::span<const Axis> axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

// Runs that are neighbours in the source belong to different steps of the last outer axis. Taking several
// such steps together uses each cache line whole.
template <class Element>
void transpose_runs(const MoveArgs& args, const Box& box, std::span<const Axis> outer, Axis middle,
                    const Executor& executor) {
  const Axis across = outer.back();
  const std::span rest = outer.first(outer.size() - 1);
  const int64_t down = ceil_div(middle.size, kRunsDown), pieces = down * ceil_div(across.size, kRunsAcross);
  const int lanes = lanes_for_elements(executor, count_of(outer) * middle.size * 2);
  for_each_item(executor, lanes, count_of(rest) * pieces, [&](int, int64_t item) {
    const auto [from, to] = locate(box, rest, item / pieces);
    const Range rows = piece(middle.size, kRunsDown, item % down),
                columns = piece(across.size, kRunsAcross, item % pieces / down);
    for (int64_t top = rows.begin; top < rows.end; top += kRunsTogether) {
      for (int64_t i = top + 2 * kRunsTogether; i < std::min(top + 3 * kRunsTogether, rows.end); ++i)
        prefetch(static_cast<const Element*>(args.from) + from + columns.begin * across.from_stride +
                     i * middle.from_stride,
                 columns.size() * kRunBytes);
      for (int64_t j = columns.begin; j < columns.end; ++j) {
        for (int64_t i = top; i < std::min(top + kRunsTogether, rows.end); ++i) {
          std::memcpy(
              static_cast<Element*>(args.to) + to + j * across.to_stride + i * middle.to_stride,
              static_cast<const Element*>(args.from) + from + j * across.from_stride + i * middle.from_stride,
              kRunBytes);
        }
      }
    }
  });
}

// Elements that are neighbours in the source belong to different steps of `middle`. Going square by square
// uses each cache line whole.
template <class Element>
void transpose_elements(const MoveArgs& args, const Box& box, std::span<const Axis> outer, Axis middle,
                        Axis inner, const Executor& executor) {
  const int64_t down = ceil_div(middle.size, kSquareSide);
  const int64_t pieces = down * ceil_div(inner.size, kSquareSide);
  const int lanes = lanes_for_elements(executor, count_of(outer) * middle.size * inner.size / 2);
  for_each_item(executor, lanes, count_of(outer) * pieces, [&](int, int64_t item) {
    const auto [from_start, to_start] = locate(box, outer, item / pieces);
    const Range rows = piece(middle.size, kSquareSide, item % down);
    const Range columns = piece(inner.size, kSquareSide, item % pieces / down);
    const Element* from = static_cast<const Element*>(args.from) + from_start + rows.begin;
    Element* to = static_cast<Element*>(args.to) + to_start + columns.begin;
    // Strides that are powers of two would crowd the lines into a few sets of the cache, so both sides meet
    // here.
    Element square[kSquareSide][kSquareSide];
    for (int64_t j = 0; j < columns.size(); ++j)
      std::copy_n(from + (columns.begin + j) * inner.from_stride, rows.size(), square[j]);
    for (int64_t i = 0; i < rows.size(); ++i) {
      Element* row = to + (rows.begin + i) * middle.to_stride;
      for (int64_t j = 0; j < columns.size(); ++j) row[j] = square[j][i];
    }
  });
}

template <class Element>
void move_box(const MoveArgs& args, const Box& box, const Executor& executor) {
  // In the order of the destination, so that writes are sequential.
  std::vector<Axis> axes(2, {1, 0, 0});
  std::ranges::copy_if(box.axes, std::back_inserter(axes), [](const Axis& axis) { return axis.size != 1; });
  std::ranges::sort(axes.begin() + 2, axes.end(), std::greater(), &Axis::to_stride);
  const Axis inner = axes.back(), middle = axes[axes.size() - 2];
  const std::span outer = std::span(axes).first(axes.size() - 2);
  if (inner.from_stride == 1 && inner.to_stride == 1 && inner.size * sizeof(Element) == kRunBytes &&
      !outer.empty() && outer.back().from_stride == inner.size)
    return transpose_runs<Element>(args, box, outer, middle, executor);
  if (middle.from_stride == 1 && inner.to_stride == 1 && std::min(middle.size, inner.size) >= kSquareSide / 2)
    return transpose_elements<Element>(args, box, outer, middle, inner, executor);
  const int64_t rows = ceil_div(kElementsInItem, inner.size), pieces = ceil_div(middle.size, rows);
  const int lanes = lanes_for_elements(executor, count_of(axes) / 4);
  for_each_item(executor, lanes, count_of(outer) * pieces, [&](int, int64_t item) {
    const auto [from_start, to_start] = locate(box, outer, item / pieces);
    const Range runs = piece(middle.size, rows, item % pieces);
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      const Element* from = static_cast<const Element*>(args.from) + from_start + run * middle.from_stride;
      Element* to = static_cast<Element*>(args.to) + to_start + run * middle.to_stride;
      if (inner.from_stride == 1 && inner.to_stride == 1) {
        std::memcpy(to, from, inner.size * sizeof(Element));
      } else if (inner.from_stride == 2 && inner.to_stride == 1) {
        // A convolution's usual stride. As a constant, it lets the loop be vectorized.
        for (int64_t i = 0, count = inner.size; i < count; ++i) to[i] = from[2 * i];
      } else {
        for (int64_t i = 0; i < inner.size; ++i) to[i * inner.to_stride] = from[i * inner.from_stride];
      }
    }
  });
}

void clear(const MoveArgs& args) {
  if (args.cleared > 0) std::memset(args.to, 0, args.cleared * args.element_bytes);
}

void move_boxes(const MoveArgs& args, const Executor& executor) {
  clear(args);
  const auto move = args.element_bytes == 1   ? move_box<uint8_t>
                    : args.element_bytes == 2 ? move_box<uint16_t>
                                              : move_box<uint32_t>;
  for (const Box& box : args.boxes) {
    if (count_of(box.axes) > 0) move(args, box, executor);
  }
}

void move_one_by_one(const MoveArgs& args, const Executor&) {
  clear(args);
  const int64_t bytes = args.element_bytes;
  for (const Box& box : args.boxes) {
    for (int64_t index = 0, count = count_of(box.axes); index < count; ++index) {
      const auto [from, to] = locate(box, box.axes, index);
      std::memcpy(static_cast<char*>(args.to) + to * bytes,
                  static_cast<const char*>(args.from) + from * bytes, bytes);
    }
  }
}

}  // namespace

KernelList<MoveKernel> kernels(Of<MoveKernel>) {
  return {{{"basic", "threads share the runs, in the order of the output"}, kernel_of<move_boxes>},
          {{kReference.name, "one element at a time; slow"}, kernel_of<move_one_by_one>}};
}

}  // namespace catlass::cpu
