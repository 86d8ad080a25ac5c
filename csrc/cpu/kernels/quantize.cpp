// Quantizes rows.
#include "cpu/block/mx_blocks.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"

namespace catlass {
namespace cpu {
namespace {

using Mode = QuantizeArgs::Mode;

// Below this a largest magnitude counts as zero.
constexpr float kFloor = 1e-12f;

template <bool portable>
class Quantize final : public QuantizeKernel {
 public:
  explicit Quantize(const Options& options) : tiles_(portable ? kPortableTiles : tiles_for(options.isa)) {}

  void run(const QuantizeArgs& args, const Executor& executor) const override {
    // Nothing is written, and nothing bounds the number of such rows.
    if (args.mode == Mode::kMx && args.columns == 0) return;
    const int lanes = lanes_for_elements(executor, args.rows * args.columns);
    const LaneBuffer<int8_t> codes(lanes, args.mode == Mode::kToken ? args.columns : 0);
    for_each_item(executor, lanes, args.rows, [&](int lane, int64_t row) {
      const void* x = advance(args.x, args.type, row * args.columns);
      if (args.mode == Mode::kMx) return mx_row(args, x, row);
      if (args.mode == Mode::kMatrix) return matrix(args, x, row);
      static_cast<float*>(args.scales)[args.scale_place(row)] =
          tiles_.quantize_row(x, args.type, args.smooth, args.columns, codes[lane]);
      std::copy_n(codes[lane], args.columns, static_cast<int8_t*>(args.codes) + row * args.columns);
    });
  }

 private:
  // Calls use(range, floats) for each run of 512 elements.
  template <class Use>
  void for_each_run(const QuantizeArgs& args, const void* x, Use use) const {
    alignas(kCacheLine) float values[kMxCoarseBlock];
    for (int64_t index = 0; index * kMxCoarseBlock < args.columns; ++index) {
      const Range run = piece(args.columns, kMxCoarseBlock, index);
      tiles_.convert(advance(x, args.type, run.begin), args.type, values, DType::kFloat32, run.size());
      use(run, values);
    }
  }

  void matrix(const QuantizeArgs& args, const void* x, int64_t row) const {
    const float largest = tiles_.largest_magnitude(x, args.type, args.columns);
    const float scale = std::max(largest, kFloor) / narrow_format(DType::kFloat8E4M3).largest;
    static_cast<float*>(args.scales)[row] = scale;
    uint8_t* codes = static_cast<uint8_t*>(args.codes) + row * args.columns;
    for_each_run(args, x, [&](Range run, const float* values) {
      tiles_.narrow_codes(values, scale, DType::kFloat8E4M3, run.size(), codes + run.begin);
    });
  }

  void mx_row(const QuantizeArgs& args, const void* x, int64_t row) const {
    const int64_t blocks = ceil_div(args.columns, kMxBlock),
                  in_byte = args.element == DType::kFloat4E2M1 ? 2 : 1;
    uint8_t* scales = static_cast<uint8_t*>(args.scales) + row * round_up(blocks, 2);
    if (blocks % 2) scales[blocks] = kMxOne;
    for_each_run(args, x, [&](Range run, float* values) {
      if (args.coarse_scales) {
        args.coarse_scales[row * ceil_div(args.columns, kMxCoarseBlock) + run.begin / kMxCoarseBlock] =
            divide_coarsely(args, values, run.size());
      }
      uint8_t* codes = static_cast<uint8_t*>(args.codes) + row * ceil_div(args.columns, in_byte);
      quantize_mx(values, run.size(), args.element, tiles_, codes + run.begin / in_byte,
                  scales + run.begin / kMxBlock);
    });
  }

  // Returns the scale, and leaves the quotients rounded to the input's type.
  float divide_coarsely(const QuantizeArgs& args, float* values, int64_t count) const {
    const float largest = tiles_.largest_magnitude(values, DType::kFloat32, count);
    const float scale = largest < kFloor ? 1 : largest / narrow_format(args.element).largest;
    for (int64_t i = 0; i < count; ++i) values[i] /= scale;
    float rounded[kMxCoarseBlock];
    tiles_.convert(values, DType::kFloat32, rounded, args.type, count);
    tiles_.convert(rounded, args.type, values, DType::kFloat32, count);
    return scale;
  }

  const Tiles& tiles_;
};

}  // namespace
}  // namespace cpu

template <>
const KernelList<QuantizeKernel>& kernels() {
  static const KernelList<QuantizeKernel> list = {
      {{"basic", "threads share the rows"}, make_kernel<cpu::Quantize<false>>},
      {{kReference.name, "the same fp32 steps, which are the definition, in portable code"},
       make_kernel<cpu::Quantize<true>>}};
  return list;
}

}  // namespace catlass
