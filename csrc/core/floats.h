// Small tensors as fp32, whatever their type.
#pragma once

#include <vector>

#include "core/scalar.h"
#include "core/tensor.h"

namespace catlass {

// The tensor's own data if that is fp32 or left out, and otherwise `copy`, which it fills.
inline const float* as_floats(const Tensor& tensor, std::vector<float>& copy) {
  if (!tensor || tensor.dtype == DType::kFloat32) return static_cast<const float*>(tensor.data);
  copy.resize(tensor.shape.count());
  for (int64_t i = 0; i < std::ssize(copy); ++i) copy[i] = read_float(tensor.data, tensor.dtype, i);
  return copy.data();
}

inline const float* floats_of(const Tensor& tensor) { return static_cast<const float*>(tensor.data); }

}  // namespace catlass
