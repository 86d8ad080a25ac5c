// General products whose operands are multiplied as floats.
#pragma once

#include "core/buffer.h"
#include "cpu/block/product_blocks.h"

namespace catlass::cpu {

class FloatBlocks final : public ProductBlocks {
 public:
  // Prepares the left operands.
  FloatBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
              const Tiles& tiles, const Executor& executor);

  void multiply(int64_t index, Range steps, float* sums, float* scratch) const override;
  void finish(int64_t index, const float* sums) const override {
    write_block(index, sums, /*applies_scales=*/true);
  }

 private:
  // A in fp32: as it is stored, or copied slab after slab so that a block reads it in order.
  struct Rows {
    const float* data = nullptr;
    int64_t stride = 0;
    int64_t slab_stride = kSlab;
    int64_t copy_start = -1;
    bool paired = false;  // if so, the copy has whole rows, with a pair of bf16 in each word

    const float* at(int64_t row, int64_t k) const {
      return data + k / kSlab * slab_stride + row * stride + k % kSlab / (paired ? 2 : 1);
    }
  };

  // One strip of a block, over one slab.
  struct Step {
    const Product& product;
    const Rows& a;
    const Operand& b;
    Range rows, columns, depth;
    float* sums;
    float* scratch;
  };

  bool takes_pairs(const Product& product, const Term& term) const;
  bool takes_dots(const Operand& b) const { return tiling_.dots && (!b.k_first || b.lines == 1); }
  int64_t slab_depth(const Rows& a, const Operand& b, Range rows) const;
  bool reads_in_place(const Term& term) const;
  void copy_left_operands(const Executor& executor);
  void multiply_strip(const Step& step) const;
  void multiply_dense(const Step& step, const FloatSlab& slab, int64_t prefetch) const;
  void multiply_pairs(const Step& step) const;
  void multiply_dots(const Step& step) const;

  std::vector<Rows> rows_;  // two for each product
  Buffer<float> copies_;
};

}  // namespace catlass::cpu
