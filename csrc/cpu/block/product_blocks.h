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
  bool preload = false;           // fetch the next slab of B, and start each block at another k
  bool serpentine = false;        // wind through windows of four row blocks, and halve the last wave's blocks
  bool dots = false;              // take dot products of lines that are stored along k
};

class ProductBlocks : public BlockGrid {
 protected:
  struct Block {
    size_t product;
    Range rows;
    Range columns;
  };

  // `step` is the k in a step, and `a_bytes` the size of an element of A as the tile reads it.
  ProductBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                int64_t step, int a_bytes, bool on_matrix_unit, const Tiles& tiles, const Executor& executor);
  ~ProductBlocks() = default;

  // Null if B is read as it is stored.
  const Strips* strips_of(const Operand& b) const;
  // The slabs of some steps, in the order in which a block takes them.
  template <class Use>
  void for_each_slab(int64_t block, Range steps, int64_t size, Use use) const;
  Range depth_of(int64_t block, Range steps) const;
  // A block's sums are [strip][row][kStrip].
  static int64_t sums_offset(const Block& block, int64_t column, int64_t row) {
    return (column - block.columns.begin) * block.rows.size() + (row - block.rows.begin) * kStrip;
  }
  // Applies the epilogue to up to kWrittenRows rows of one strip.
  static constexpr int64_t kWrittenRows = 4;
  void write_rows(const Product& product, Range rows, Range columns, const float* z) const;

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

template <class Use>
void ProductBlocks::for_each_slab(int64_t block, Range steps, int64_t size, Use use) const {
  const Range depth = depth_of(block, steps);
  if (depth.empty()) return;
  const int64_t first = depth.begin / size, count = ceil_div(depth.end, size) - first;
  for (int64_t turn = 0; turn < count; ++turn) {
    const int64_t index = first + (turn + (tiling_.preload ? block : 0)) % count;
    use(piece(depth.end, size, index).intersect(depth));
  }
}

}  // namespace catlass::cpu
