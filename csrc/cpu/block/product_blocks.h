// General products as one grid of blocks, each some rows by some strips of columns of one product.
#pragma once

#include <map>
#include <span>

#include "cpu/block/strips.h"
#include "cpu/schedule/grid.h"
#include "ops/product.h"

namespace catlass::cpu {

// The choices that make a variant, apart from its schedule.
struct Tiling {
  enum class Copy { kWhenNeeded, kWhenItPays, kAlways };

  Copy copy = Copy::kWhenNeeded;  // of operands into aligned buffers, before the blocks run
  bool resident_rows = false;     // few enough rows that all their K stays in the L2 cache
  int strips = 1;                 // in a block; each slab of A serves all of them in turn
  bool dots = false;              // take dot products of lines that are stored along k
};

class ProductBlocks : public BlockGrid {
 public:
  struct Block {
    size_t product;
    Range rows;
    Range columns;
  };

  // The blocks come product by product, and row by row.
  const Block& block(int64_t index) const { return list_[index]; }
  const Product& product(size_t index) const { return products_[index]; }

 protected:
  // `step` is the k in a step, and `a_bytes` the size of an element of A as the tile reads it.
  ProductBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                int64_t step, int a_bytes, bool on_matrix_unit, const Tiles& tiles, const Executor& executor);
  ~ProductBlocks() = default;

  // Null if B is read as it is stored.
  const Strips* strips_of(const Operand& b) const;
  // Calls use(depth) for each slab of a block's steps. Slabs end on multiples of `size`.
  template <class Use>
  void for_each_slab(int64_t index, Range steps, int64_t size, Use use) const {
    const Block& block = list_[index];
    const Range needed = products_[block.product].depth(block.rows, block.columns);
    const Range depth = needed.intersect({steps.begin * step_, steps.end * step_});
    if (depth.empty()) return;
    for (const Range slab : Chunks{{depth.begin / size * size, depth.end}, size}) use(slab.intersect(depth));
  }
  // A block's sums are [strip][row][kStrip].
  static int64_t sums_offset(const Block& block, int64_t column, int64_t row) {
    return (column - block.columns.begin) * block.rows.size() + (row - block.rows.begin) * kStrip;
  }
  // Applies the epilogue to a block's float sums, after the product's scales if asked.
  void write_block(int64_t index, const float* sums, bool applies_scales) const;
  // Applies the epilogue to a few rows of one strip. Storing so few overlaps with scaling the next ones.
  static constexpr int64_t kWrittenRows = 4;
  void write_rows(const Product& product, Range rows, Range columns, const float* z) const;
  // Prefetches Y some rows below these. Its rows lie too far apart for the CPU's own prefetcher.
  void prefetch_output(const Product& product, Range rows, Range columns) const;

  const ProductArgs& args_;
  const std::span<const Product> products_;
  const Tiling tiling_;
  const Tiles& tiles_;
  std::vector<Block> list_;

 private:
  void cut(size_t product, int64_t most_rows, int64_t unit, int64_t least_pieces);
  void copy_right_operands(const Executor& executor);

  int64_t step_;
  std::map<const Operand*, Strips> copies_;
};

}  // namespace catlass::cpu
