// Quantizes rows.
#include <cmath>

#include "cpu/block/mx_blocks.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

using Mode = QuantizeArgs::Mode;

// Below this a largest magnitude counts as zero.
constexpr float kFloor = 1e-12f;

// Calls use(range, floats) for each run of 512 elements.
template <class Use>
void for_each_run(const QuantizeArgs& args, const Tiles& tiles, const void* x, Use use) {
  alignas(kCacheLine) float values[kMxCoarseBlock];
  for (int64_t index = 0; index * kMxCoarseBlock < args.columns; ++index) {
    const Range run = piece(args.columns, kMxCoarseBlock, index);
    tiles.convert(advance(x, args.type, run.begin), args.type, values, DType::kFloat32, run.size());
    use(run, values);
  }
}

void quantize_matrix(const QuantizeArgs& args, const Tiles& tiles, const void* x, int64_t row) {
  const float largest = tiles.largest_magnitude(x, args.type, args.columns);
  const float scale = std::max(largest, kFloor) / narrow_format(DType::kFloat8E4M3).largest;
  static_cast<float*>(args.scales)[row] = scale;
  uint8_t* codes = static_cast<uint8_t*>(args.codes) + row * args.columns;
  for_each_run(args, tiles, x, [&](Range run, const float* values) {
    tiles.narrow_codes(values, scale, DType::kFloat8E4M3, run.size(), codes + run.begin);
  });
}

// Returns the scale, and leaves the quotients rounded to the input's type.
float divide_coarsely(const QuantizeArgs& args, const Tiles& tiles, float* values, int64_t count) {
  const float largest = tiles.largest_magnitude(values, DType::kFloat32, count);
  const float scale = largest < kFloor ? 1 : largest / narrow_format(args.element).largest;
  for (int64_t i = 0; i < count; ++i) values[i] /= scale;
  float rounded[kMxCoarseBlock];
  tiles.convert(values, DType::kFloat32, rounded, args.type, count);
  tiles.convert(rounded, args.type, values, DType::kFloat32, count);
  return scale;
}

void quantize_mx_row(const QuantizeArgs& args, const Tiles& tiles, const void* x, int64_t row) {
  const int64_t blocks = ceil_div(args.columns, kMxBlock),
                in_byte = args.element == DType::kFloat4E2M1 ? 2 : 1;
  uint8_t* scales = static_cast<uint8_t*>(args.scales) + row * round_up(blocks, 2);
  if (blocks % 2) scales[blocks] = kMxOne;
  for_each_run(args, tiles, x, [&](Range run, float* values) {
    if (args.coarse_scales) {
      args.coarse_scales[row * ceil_div(args.columns, kMxCoarseBlock) + run.begin / kMxCoarseBlock] =
          divide_coarsely(args, tiles, values, run.size());
    }
    uint8_t* codes = static_cast<uint8_t*>(args.codes) + row * ceil_div(args.columns, in_byte);
    quantize_mx(values, run.size(), args.element, tiles, codes + run.begin / in_byte,
                scales + run.begin / kMxBlock);
  });
}

void quantize_tensor(const QuantizeArgs& args, const Tiles& tiles, const Executor& executor) {
  constexpr int64_t kItemElements = 1 << 13;
  const float* x = static_cast<const float*>(args.x);
  const int64_t count = args.rows * args.columns;
  const int64_t items = ceil_div(count, kItemElements);
  const int lanes = lanes_for_elements(executor, count / 2);
  std::vector<ValueRange> ranges(items);
  for_each_item(executor, lanes, items, [&](int, int64_t item) {
    const Range run = piece(count, kItemElements, item);
    ranges[item] = tiles.value_range(x + run.begin, run.size());
  });
  ValueRange all;
  for (const ValueRange& range : ranges) {
    all.lowest = std::min(all.lowest, range.lowest);
    all.highest = std::max(all.highest, range.highest);
    all.is_finite &= range.is_finite;
  }
  const float scale = !all.is_finite ? NAN : all.highest > all.lowest ? (all.highest - all.lowest) / 255 : 1;
  const float negated_lowest = -all.lowest;
  *static_cast<float*>(args.scales) = scale;
  tiles.quantize_uint8(&negated_lowest, 1, scale, 0, args.zero_point);
  if (!args.codes) return;
  for_each_item(executor, lanes, items, [&](int, int64_t item) {
    const Range run = piece(count, kItemElements, item);
    tiles.quantize_uint8(x + run.begin, run.size(), scale, *args.zero_point,
                         static_cast<uint8_t*>(args.codes) + run.begin);
  });
}

void quantize(const QuantizeArgs& args, const Tiles& tiles, const Executor& executor) {
  if (args.mode == Mode::kTensor) return quantize_tensor(args, tiles, executor);
  // Nothing is written, and nothing bounds the number of such rows.
  if (args.mode == Mode::kMx && args.columns == 0) return;
  const int lanes = lanes_for_elements(executor, args.rows * args.columns);
  const LaneBuffer<int8_t> codes(lanes, args.mode == Mode::kToken ? args.columns : 0);
  for_each_item(executor, lanes, args.rows, [&](int lane, int64_t row) {
    const void* x = advance(args.x, args.type, row * args.columns);
    if (args.mode == Mode::kMx) return quantize_mx_row(args, tiles, x, row);
    if (args.mode == Mode::kMatrix) return quantize_matrix(args, tiles, x, row);
    static_cast<float*>(args.scales)[args.scale_place(row)] =
        tiles.quantize_row(x, args.type, args.smooth, args.columns, codes[lane]);
    std::copy_n(codes[lane], args.columns, static_cast<int8_t*>(args.codes) + row * args.columns);
  });
}

void quantize_portably(const QuantizeArgs& args, const Executor& executor) {
  quantize(args, kPortableTiles, executor);
}

}  // namespace

KernelList<QuantizeKernel> kernels(Of<QuantizeKernel>) {
  return {{{"basic", "threads share the rows"}, kernel_of<quantize>},
          {{kReference.name, "the same fp32 steps, which are the definition, in portable code"},
           kernel_of<quantize_portably>}};
}

}  // namespace catlass::cpu
