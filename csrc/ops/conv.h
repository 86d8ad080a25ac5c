// A convolution as a matrix product, without a copy of the input for each tap.
//
// The input is padded and, along a strided axis, split by the remainder of its coordinate. Each tap then
// reads one contiguous stretch of that staged copy, which serves as a row of B. The stretch also covers some
// positions past the end of each output row; those are computed and dropped.
#pragma once

#include "ops/layout.h"
#include "ops/operand.h"

namespace catlass {

struct ConvSettings {
  std::vector<int64_t> strides, dilations, pads;  // each may be empty

  // Checks the lists, and fills in their defaults for this many spatial axes.
  ConvSettings for_axes(size_t count) const;
  // -1 if a size is unknown.
  int64_t output_size(size_t axis, int64_t input, int64_t kernel) const;
};

// A whole convolution of plain tensors, with its settings filled in.
struct ConvArgs {
  Tensor x, w;
  const float* bias;
  ConvSettings settings;
  Shape y_shape;
  void* y;
};

class ConvPlan {
 public:
  // For plain shapes.
  ConvPlan(const Shape& x, const Shape& w, const ConvSettings& settings);

  // Each for one image.
  MoveArgs stage(const void* x, void* staged, int64_t element_bytes) const;
  MoveArgs unstage(const void* wide, void* y, int64_t element_bytes) const;
  // B. The staged copy must have room for 16 more elements.
  Operand patches(const void* staged, DType type) const;

  Shape y;
  int64_t staged_elements;
  int64_t positions;                // the columns of B, and of the wide output
  std::vector<int64_t> row_starts;  // for each input channel and tap

 private:
  std::vector<Box> stage_boxes_;
  Box output_box_;
};

}  // namespace catlass
