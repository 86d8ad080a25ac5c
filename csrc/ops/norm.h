// Normalization of rows, with a residual add in front.
#pragma once

#include "core/executor.h"
#include "core/tensor.h"

namespace catlass {

// S = X + residual + input_bias;  Y = (S - mean) / sqrt(variance + epsilon) * weight + bias.
// Without `centered` the mean counts as 0, which makes it an RMS norm.
struct NormArgs {
  Tensor x;
  int axis = -1;      // the first normalized axis
  Tensor residual;    // X's shape, or its trailing axes, repeated
  Tensor input_bias;  // these three have one element for each normalized one
  Tensor weight;
  Tensor bias;
  bool centered = false;
  float epsilon = 0;
  void* y = nullptr;
  void* sum = nullptr;    // receives S, if set
  float* mean = nullptr;  // these two receive one number for each row, if set
  float* inverse_deviation = nullptr;

  void check() const;
  int64_t width() const { return x.shape.count(axis < 0 ? axis + x.shape.rank() : axis, x.shape.rank()); }
};

// RMS norms of the heads that lie in each row from column `start` on, in fp32. The rest of a row is copied.
struct HeadNormArgs {
  Tensor x;
  Tensor weight;  // [heads, size]
  float epsilon = 0;
  int64_t start = 0;
  float* y = nullptr;

  void check() const;
  int64_t size() const { return weight.shape[1]; }
  const float* gains() const { return static_cast<const float*>(weight.data); }
  const float* row(int64_t index) const { return static_cast<const float*>(x.data) + index * x.shape[-1]; }
};

class NormKernel {
 public:
  virtual ~NormKernel() = default;
  virtual void run(const NormArgs& args, const Executor& executor) const = 0;
  virtual void run(const HeadNormArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
