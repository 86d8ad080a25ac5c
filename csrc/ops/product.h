// Any number of independent matrix products with an epilogue: what every general matrix op is lowered to.
#pragma once

#include <vector>

#include "core/executor.h"
#include "ops/activation.h"
#include "ops/chain.h"
#include "ops/conv.h"
#include "ops/levels.h"
#include "ops/operand.h"

namespace catlass {

struct Term {
  Operand a;
  const Operand* b = nullptr;
};

// Where a triangular operand is not zero. Kernels may skip the rest.
enum class Triangle { kNone, kUpToRow, kFromRow, kUpToColumn, kFromColumn };

// Y = out_scale * act(alpha * Z + beta * C + bias + row_bias) + residual, where null terms are left out.
//
// Z is the sum of A * B over the terms, times b_scale and a_scale. For integers the sum is exact, and with
// ProductArgs::scale_block, Z is the sum of such values over the blocks of K. An int32 Y is the exact sum
// plus integer_bias.
struct Product {
  Term term;
  Term second = {};  // optional, with the same sizes
  Triangle triangle = Triangle::kNone;

  // For 8-bit integers: all three or none, and uint8 needs them. A and B count less their zero points, and
  // the sum is taken modulo 2^32. They exclude a second term, a_scale and scale_block.
  const int32_t* a_zero = nullptr;  // [m]
  const int32_t* b_zero = nullptr;  // [n]
  const int32_t* b_sums = nullptr;  // [n]: the sum over k of B less its zero point
  // With those, an fp32 A stands for the uint8 codes round(A / a_step) + a_zero, which saturate.
  float a_step = 1;
  // With those, Z may be rounded to the nearest of some levels, as quantizing and dequantizing it would.
  const Levels* z_levels = nullptr;

  const float* a_scale = nullptr;  // [m, blocks of K]
  const float* b_scale = nullptr;  // [blocks of K, n]
  float alpha = 1;
  float beta = 1;
  const void* c = nullptr;  // laid out like Y, and may be Y
  const float* bias = nullptr;
  const float* row_bias = nullptr;
  const int32_t* integer_bias = nullptr;
  const float* out_scale = nullptr;
  const void* residual = nullptr;  // of Y's type and layout
  void* y = nullptr;
  int64_t ldy = 0;
  int64_t first_row = 0;  // of a group, among the rows of all; only a chain reads it

  int64_t m() const { return term.a.lines; }
  int64_t n() const { return term.b->lines; }
  int64_t k() const { return term.a.k; }

  // The k that matter to these outputs.
  Range depth(Range rows, Range columns) const {
    const Range bounds[] = {
        {0, k()}, {0, rows.end}, {rows.begin, k()}, {0, columns.end}, {columns.begin, k()}};
    return bounds[static_cast<int>(triangle)];
  }
};

// The products are all of floats or all of integers.
struct ProductArgs {
  std::vector<Product> products;
  DType y_type = DType::kNone;
  DType c_type = DType::kNone;
  Activation activation = Activation::kNone;
  float slope = 0;
  int64_t scale_block = 0;  // a multiple of 32, or 0 for all of K

  // Drops a product without outputs, such as an empty group's.
  void add(const Product& product) {
    if (product.m() > 0 && product.n() > 0) products.push_back(product);
  }

  Cost cost() const {
    Cost cost;
    for (const Product& p : products) {
      const int64_t elements = p.n() * p.k() * (p.second.b ? 2 : 1);
      cost.operations += (p.triangle == Triangle::kNone ? 2 : 1) * p.m() * elements;
      cost.bytes += elements * bits_of(p.term.b->type) / 8;
    }
    return cost;
  }
};

class ProductKernel {
 public:
  virtual ~ProductKernel() = default;
  // Packs a constant B. Returns null if this kernel reads it as it is stored.
  virtual WeightPtr pack(const Operand& b) const = 0;
  virtual void run(const ProductArgs& args, const Executor& executor) const = 0;
  // Optional fast paths. If one returns false, it has done nothing, and the caller falls back on `run`.
  virtual bool run_chain(const ProductArgs&, const Chain&, const Executor&) const { return false; }
  virtual bool convolve(const ConvArgs&, const Executor&) const { return false; }
};

// Runs like Matmul, but its kernels also say how the four real products are grouped.
class ComplexKernel : public ProductKernel {};

}  // namespace catlass
