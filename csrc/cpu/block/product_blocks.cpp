#include "cpu/block/product_blocks.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Each slab of B is decoded once for this many rows, whose sums still fit the L2 cache.
constexpr int64_t kMaxRows = 528;
constexpr int64_t kRowsAhead = 8;
// A multiple of every tile's height.
constexpr int64_t kRowUnit = 12;
// A matrix unit is too fast for rows that come from beyond the L2 cache, and takes two bands at a time.
constexpr int64_t kMaxMatrixRows = 256;
constexpr int64_t kMatrixRowUnit = 2 * kMatrixRows;

}  // namespace

ProductBlocks::ProductBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                             int64_t step, int a_bytes, bool on_matrix_unit, const Tiles& tiles,
                             const Executor& executor)
    : args_(args), products_(products), tiling_(tiling), tiles_(tiles), step_(step) {
  int64_t columns = 0;
  for (const Product& product : products) columns += ceil_div(product.n(), kStrip * tiling.strips);
  for (size_t index = 0; index < products.size(); ++index) {
    const Product& product = products[index];
    const int64_t resident = kBlockBytes / (a_bytes * product.k() + 1);
    const int64_t most = tiling.resident_rows ? resident : kMaxRows / tiling.strips;
    // Where there are few strips, more blocks of rows keep the threads even.
    cut(index, std::clamp(most, kMinBlockRows, on_matrix_unit ? kMaxMatrixRows : kMaxRows),
        on_matrix_unit ? kMatrixRowUnit : kRowUnit, ceil_div(4 * (executor.threads() - 1), columns));
    steps = std::max(steps, ceil_div(product.k(), step));
    work += static_cast<double>(product.m() + 16) * static_cast<double>(product.n() * product.k()) * a_bytes;
  }
  blocks = std::ssize(list_);
  for (const Block& block : list_)
    sum_floats = std::max(sum_floats, block.rows.size() * round_up(block.columns.size(), kStrip));
  scratch_floats = kSlab * kStrip;
  if (tiling.copy == Tiling::Copy::kAlways) copy_right_operands(executor);
}

void ProductBlocks::cut(size_t product, int64_t most_rows, int64_t unit, int64_t least_pieces) {
  const int64_t m = products_[product].m();
  const int64_t pieces = std::max(ceil_div(m, most_rows), std::min(least_pieces, m / kMinBlockRows));
  for (const Range rows : Chunks{{0, m}, round_up(ceil_div(m, pieces), unit)}) {
    for (const Range columns : Chunks{{0, products_[product].n()}, kStrip * tiling_.strips})
      list_.push_back({product, rows, columns});
  }
}

void ProductBlocks::copy_right_operands(const Executor& executor) {
  std::vector<std::pair<const Operand*, int64_t>> items;
  for (const Product& product : products_) {
    for (const Operand* b : {product.term.b, product.second.b}) {
      if (!b || b->packed) continue;
      const auto [copy, is_new] = copies_.try_emplace(b, *b, tiles_, Lifetime::kOneRun);
      for (int64_t strip = 0; is_new && strip < copy->second.count(); ++strip) items.emplace_back(b, strip);
    }
  }
  for_each_item(executor, lanes_for(executor, work, kProductWorkForLane), std::ssize(items),
                [&](int, int64_t item) {
                  const auto [b, strip] = items[item];
                  copies_.at(b).write(*b, strip, tiles_);
                });
}

const Strips* ProductBlocks::strips_of(const Operand& b) const {
  if (b.packed) return static_cast<const Strips*>(b.packed.get());
  const auto copy = copies_.find(&b);
  return copy == copies_.end() ? nullptr : &copy->second;
}

void ProductBlocks::write_block(int64_t index, const float* sums, bool applies_scales) const {
  const Block& block = list_[index];
  const Product& product = products_[block.product];
  const bool has_scales = applies_scales && (product.a_scale || product.b_scale);
  for (const Range columns : Chunks{block.columns, kStrip}) {
    for (const Range rows : Chunks{block.rows, kWrittenRows}) {
      const float* z = sums + sums_offset(block, columns.begin, rows.begin);
      float scaled[kWrittenRows * kStrip];
      for (int64_t i = 0; has_scales && i < rows.size(); ++i) {
        const float a_scale = product.a_scale ? product.a_scale[rows.begin + i] : 1;
        for (int64_t j = 0; j < columns.size(); ++j)
          scaled[i * kStrip + j] =
              z[i * kStrip + j] * (product.b_scale ? product.b_scale[columns.begin + j] : 1) * a_scale;
      }
      prefetch_output(product, rows, columns);
      write_rows(product, rows, columns, has_scales ? scaled : z);
    }
  }
}

void ProductBlocks::prefetch_output(const Product& product, Range rows, Range columns) const {
  const int64_t bytes = size_of(args_.y_type);
  for (int64_t row = rows.begin + kRowsAhead; row < std::min(rows.end + kRowsAhead, product.m()); ++row) {
    const char* y = static_cast<const char*>(product.y) + (row * product.ldy + columns.begin) * bytes;
    for (int64_t byte = 0; byte < columns.size() * bytes; byte += kCacheLine) __builtin_prefetch(y + byte, 1);
  }
}

void ProductBlocks::write_rows(const Product& product, Range rows, Range columns, const float* z) const {
  const int64_t corner = rows.begin * product.ldy + columns.begin;
  tiles_.epilogue({.rows = rows.size(),
                   .columns = columns.size(),
                   .z = z,
                   .ldz = kStrip,
                   .alpha = product.alpha,
                   .beta = product.beta,
                   .c = product.c && product.beta != 0 ? advance(product.c, args_.c_type, corner) : nullptr,
                   .c_type = args_.c_type,
                   .bias = product.bias ? product.bias + columns.begin : nullptr,
                   .row_bias = product.row_bias ? product.row_bias + rows.begin : nullptr,
                   .activation = args_.activation,
                   .slope = args_.slope,
                   .out_scale = product.out_scale ? product.out_scale + columns.begin : nullptr,
                   .residual = product.residual ? advance(product.residual, args_.y_type, corner) : nullptr,
                   .y = advance(product.y, args_.y_type, corner),
                   .y_type = args_.y_type,
                   .ldy = product.ldy});
}

}  // namespace catlass::cpu
