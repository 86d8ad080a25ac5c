// Activations times weights, with an epilogue.
#pragma once

#include <optional>
#include <span>

#include "core/executor.h"
#include "ops/activation.h"
#include "ops/weight.h"

namespace catlass {

// How activations meet integer weights. kInt8Fp4 is kInt8 for weights of e2m1 too; other weights always get
// fp32. kInt8Token gives a whole row of activations one scale, and needs 8-bit weights with one scale for
// each row and no zero points. kBf16 rounds activations to bf16, and needs weights that are `paired`.
enum class Compute { kFp32, kInt8, kInt8Fp4, kInt8Token, kBf16 };
// Those that a node may ask for.
constexpr const char* kComputeNames[] = {"fp32", "int8", "int8_fp4", "int8_token"};

// Whether activations are rounded to int8 for a weight of this format, which is null for floats.
constexpr bool rounds_activations(Compute compute, const WeightFormat* format) {
  if (!format || compute == Compute::kFp32) return false;
  return format->is_integer() || format->is_rotated || (format->is_e2m1() && compute == Compute::kInt8Fp4);
}

// With int8 compute, this many activations share a scale, or half as many under blocks of 16.
constexpr int kActivationGroup = 32;

// All rows of a tensor, or those that are listed.
struct Rows {
  const Tensor& tensor;
  std::span<const int64_t> listed;

  int64_t count() const { return listed.empty() ? tensor.shape.rows() : std::ssize(listed); }
  int64_t width() const { return tensor.shape[-1]; }
  const void* at(int64_t row) const {
    return advance(tensor.data, tensor.dtype, (listed.empty() ? row : listed[row]) * width());
  }
};

// A further term of a linear op's product, such as a LoRA's update. Several threads may call it at once.
class LinearTerm {
 public:
  // Adds to sums[(row - rows.begin) * stride + column - columns.begin]. The columns are those of one part,
  // and begin on a multiple of 16. `sums` must have room for whole groups of 16.
  virtual void add(size_t part, Range rows, Range columns, float* sums, int64_t stride) const = 0;

 protected:
  ~LinearTerm() = default;
};

// Z = alpha * (X * concat(parts)^T + term) + bias;  Y = act(Z) + residual.
// When gated, there are two parts of equal size and Y = act(Z of the first) * (Z of the second) + residual.
struct LinearArgs {
  static constexpr size_t kMostParts = 3;

  Tensor x;  // [..., K]; the bias, the residual and Y have its type
  std::span<const WeightPtr> parts;
  Tensor bias;
  Tensor residual;
  float alpha = 1;
  Activation activation = Activation::kNone;
  bool gated = false;
  std::optional<ClampedSwiGlu> clamped;  // if set, replaces the activation and the gating
  Compute compute = Compute::kFp32;
  bool allows_rough_activation = false;  // with an error far below that of int8
  void* y = nullptr;
  // If set, each part has an output of its own in place of its columns of Y, and there is no residual.
  std::span<void* const> part_outputs;
  // If set, only these rows of X are multiplied, and each goes to the matching row of Y.
  std::span<const int64_t> x_rows, y_rows;
  const LinearTerm* term = nullptr;

  Rows rows() const { return {x, x_rows}; }
  // Checks the inputs against each other and returns the shape of Y.
  Shape check() const;
  Cost cost() const;
};

class LinearKernel : public WeightPacker {
 public:
  virtual void run(const LinearArgs& args, const Executor& executor) const = 0;
  // Independent products with one K, none of them empty.
  virtual void run_all(std::span<const LinearArgs> products, const Executor& executor) const {
    for (const LinearArgs& args : products) run(args, executor);
  }
};

}  // namespace catlass
