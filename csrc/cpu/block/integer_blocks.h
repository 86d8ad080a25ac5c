// General products of integers, which are summed exactly.
#pragma once

#include "cpu/block/exact_rows.h"
#include "cpu/block/product_blocks.h"

namespace catlass::cpu {

// A block's sums are int32, unless K has blocks with scales of their own.
class IntegerBlocks final : public ProductBlocks {
 public:
  // Prepares the left operands.
  IntegerBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                const Tiles& tiles, const Executor& executor);

  void multiply(int64_t index, Range steps, float* sums, float* scratch) const override;
  void add(float* sums, const float* more) const override;
  void finish(int64_t index, const float* sums) const override;
  void compute(int64_t index, float* sums, float* scratch) const override;

 private:
  void copy_rows(size_t product, Range rows, uint8_t* scratch) const;
  // Adds the product of a block's rows and one strip to `sums`.
  void multiply_strip(const Block& block, Range columns, Range depth, int32_t* sums, uint8_t* scratch) const;
  bool skips_zeros(const Block& block) const {
    return tiles_.sparse_product && block.rows.size() <= kMostSparseRows;
  }
  void multiply_sparse(const Block& block, const SparseRun& run, Range depth, int32_t* sums) const;
  // Turns the exact sums of a few rows of one strip into outputs.
  void finish_rows(const Block& block, Range rows, Range columns, const int32_t* sums) const;

  std::vector<std::shared_ptr<const ExactRows>> rows_;  // for each product; those of one A share theirs
};

}  // namespace catlass::cpu
