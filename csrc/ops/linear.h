// Activations times weights, with an epilogue.
#pragma once

#include <span>

#include "core/executor.h"
#include "ops/activation.h"
#include "ops/weight.h"

namespace catlass {

// How activations meet quantized weights. Float weights always get fp32. kInt8Token gives a whole row of
// activations one scale, and needs 8-bit weights with one scale for each row and no zero points.
enum class Compute { kFp32, kInt8, kInt8Token };
constexpr const char* kComputeNames[] = {"fp32", "int8", "int8_token"};

// With int8 compute, this many activations share a scale, or half as many under blocks of 16.
constexpr int kActivationGroup = 32;

// Z = alpha * X * concat(parts)^T + bias;  Y = act(Z) + residual.
// When gated, there are two parts of equal size and Y = act(Z of the first) * (Z of the second) + residual.
struct LinearArgs {
  Tensor x;  // [..., K]; the bias, the residual and Y have its type
  std::span<const WeightPtr> parts;
  Tensor bias;
  Tensor residual;
  float alpha = 1;
  Activation activation = Activation::kNone;
  bool gated = false;
  Compute compute = Compute::kFp32;
  void* y = nullptr;

  // Checks the inputs against each other and returns the shape of Y.
  Shape check() const;
  Cost cost() const;
};

class LinearKernel : public WeightPacker {
 public:
  virtual void run(const LinearArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
