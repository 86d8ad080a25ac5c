// Decodes stretches of an operand, whatever its format, into the forms that the tiles read.
#pragma once

#include "cpu/tile/tiles.h"
#include "ops/operand.h"

namespace catlass::cpu {

// The k that one read may cover.
constexpr int64_t kSlab = 256;

// A slab of B in floats, as DenseProduct describes it.
struct FloatSlab {
  const void* data;
  DType type;
  int64_t panel_stride;
  int64_t k_stride;
  const int64_t* row_starts = nullptr;
};

// Each call covers at most kStrip lines and kSlab k.
class OperandReader {
 public:
  OperandReader(const Operand& operand, const Tiles& tiles) : operand_(operand), tiles_(tiles) {}

  // out[line * stride + k]. Writes rows of whole vectors, with any values past the depth.
  void read_lines(Range lines, Range depth, float* out, int64_t stride) const;
  // Into kSlab x kStrip floats. The rest of a last panel holds numbers that do not matter.
  FloatSlab read_slab(Range lines, Range depth, float* out) const;
  // These two point to stored floats that need no decoding, and are null for any other operand. The slab may
  // have row_starts, for the overlapping rows of a convolution in fp32.
  FloatSlab view_slab(Range lines, Range depth) const;
  const void* view_line(int64_t line, int64_t k) const;

  // One byte for each element, out[line * stride + k]. int4 becomes int8; all else keeps its code.
  void read_code_lines(Range lines, Range depth, uint8_t* out, int64_t stride) const;
  // Integers plus their code offset, as the vectors of ExactProduct.
  void read_code_panels(Range lines, Range depth, uint8_t* out, int64_t panel_bytes) const;

 private:
  bool is_plain() const;
  // Calls use(place, offset, count) for each contiguous piece of a stored row.
  template <class Use>
  void for_each_run(int64_t row, Range columns, Use use) const;
  void read_codes(int64_t row, Range columns, uint8_t* out) const;
  void read_floats(int64_t row, Range columns, float* out) const;

  const Operand& operand_;
  const Tiles& tiles_;
};

}  // namespace catlass::cpu
