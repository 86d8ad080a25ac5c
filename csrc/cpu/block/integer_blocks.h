// General products of integers, which are summed exactly.
#pragma once

#include <deque>

#include "cpu/block/activations.h"
#include "cpu/block/product_blocks.h"

namespace catlass::cpu {

// A block's sums are int32, unless K has blocks with scales of their own.
class IntegerBlocks final : public ProductBlocks {
 public:
  // Prepares the left operands.
  IntegerBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                const Tiles& tiles, const Executor& executor);

  void multiply(int64_t block, Range steps, float* sums, float* scratch) const override;
  void add(float* sums, const float* more) const override;
  void finish(int64_t block, const float* sums) const override;

 private:
  // Adds the product of some rows and one strip to `sums`.
  void multiply_strip(const Block& block, Range columns, Range depth, int32_t* sums, uint8_t* scratch) const;
  bool skips_zeros(const Block& block) const {
    return tiles_.sparse_product && block.rows.size() <= kMostSparseRows;
  }
  void multiply_sparse(const Block& block, const SparseRun& run, Range depth, int32_t* sums) const;
  // Centres and scales one strip's sums over `depth`.
  void scale(const Block& block, Range rows, Range columns, Range depth, const int32_t* sums, float* out,
             int64_t stride, bool accumulate) const;
  // Then the sums can go straight to Y.
  bool is_only_scaled(const Product& product) const;

  std::deque<ExactRows> rows_;
};

}  // namespace catlass::cpu
