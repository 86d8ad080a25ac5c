// Rotated activations, and their products with rotated weights.
#pragma once

#include <array>
#include <optional>

#include "cpu/block/panels.h"

namespace catlass::cpu {

class RotatedRows {
 public:
  // With `unpacks`, a weight is unpacked once for all rows of a block. That pays from about a dozen rows on.
  RotatedRows(const LinearArgs& args, bool unpacks, const Tiles& tiles, const Executor& executor);

  int64_t scratch_floats(int64_t rows) const;
  // Overwrites sums[row * stride + column]. `depth` starts on a multiple of 32.
  void multiply(const Panels& weight, Range rows, Range panels, Range depth, float* sums, int64_t stride,
                float* scratch, const BlockOutput& output) const;

 private:
  // Each takes up to a strip of panels, and writes out[row][kStrip].
  void multiply_floats(const Panels& weight, Range rows, Range panels, Range depth, float* out,
                       uint8_t* scratch) const;
  // It returns true if every weight counted 128 too much.
  bool multiply_codes(const Panels& weight, Range rows, Range panels, Range depth, int32_t* out,
                      uint8_t* scratch, const BlockOutput& output) const;
  void multiply_bytes(Range rows, Range depth, ExactProduct product, int64_t later_bytes,
                      const BlockOutput& output) const;
  void multiply_blocks(Range rows, Range depth, RotatedProduct product, int64_t later_bytes) const;

  const int8_t* codes_at(int64_t row, int64_t k) const { return codes_.data() + row * stride_ + k; }

  const Tiles& tiles_;
  const bool unpacks_;
  const int64_t k_, padded_k_, stride_;
  Buffer<float> floats_;  // only with fp32 compute, which needs nothing below
  Buffer<int8_t> codes_;
  Buffer<QuantizedRow> rows_;
  std::array<Buffer<int32_t>, 8> starts_;  // by the bits of the weights that need them
  std::optional<ExactRows> for_bytes_;     // if a weight has 8 bits
};

}  // namespace catlass::cpu
