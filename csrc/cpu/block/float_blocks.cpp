#include "cpu/block/float_blocks.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Lines of A that one item copies.
constexpr int64_t kCopiedLines = 32;

const Term& term_of(const Product& product, size_t index) {
  return index % 2 ? product.second : product.term;
}

bool is_bfloat16(const Term& term) {
  return term.a.type == DType::kBfloat16 && term.b->type == DType::kBfloat16;
}

}  // namespace

FloatBlocks::FloatBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                         const Tiles& tiles, const Executor& executor)
    : ProductBlocks(args, products, tiling, kMxBlock, sizeof(float),
                    tiles.has_matrix_unit() && is_bfloat16(products[0].term), tiles, executor),
      rows_(2 * products.size()) {
  copy_left_operands(executor);
  if (std::ranges::any_of(rows_, &Rows::paired)) scratch_floats += tiles.pairs->depth / 2 * kStrip;
}

bool FloatBlocks::takes_pairs(const Product& product, const Term& term) const {
  return tiles_.pairs && is_bfloat16(term) && product.triangle == Triangle::kNone && !tiling_.dots;
}

bool FloatBlocks::reads_in_place(const Term& term) const {
  const Operand& a = term.a;
  const Strips* strips = strips_of(*term.b);
  // The narrow tile reads A in whole blocks of 32.
  if (a.k == 0 || a.type != DType::kFloat32 || a.k_first || (strips && strips->is_narrow() && a.k % kMxBlock))
    return false;
  const bool pays = a.k > kSlab && term.b->lines > 4 * kStrip && a.lines > kMinBlockRows;
  if (tiling_.copy == Tiling::Copy::kAlways || (tiling_.copy == Tiling::Copy::kWhenItPays && pays))
    return false;
  return OperandReader(a, tiles_).view_line(0, 0);
}

void FloatBlocks::copy_left_operands(const Executor& executor) {
  std::vector<std::pair<size_t, Range>> items;
  int64_t floats = 0;
  for (size_t index = 0; index < rows_.size(); ++index) {
    const Term& term = term_of(products_[index / 2], index);
    if (!term.b) continue;
    const Operand& a = term.a;
    if (reads_in_place(term)) {
      rows_[index] = {static_cast<const float*>(OperandReader(a, tiles_).view_line(0, 0)), a.row_stride};
      continue;
    }
    if (takes_pairs(products_[index / 2], term)) {
      // The extra cache line keeps the rows of a tile in different sets of the L1 cache.
      rows_[index] = {nullptr, round_up(a.k, kMxBlock) / 2 + kLanes, kSlab / 2, floats, true};
      floats += checked_product(a.lines, rows_[index].stride);
    } else {
      const int64_t stride = std::min(kSlab, round_up(a.k, kMxBlock));
      rows_[index] = {nullptr, stride, a.lines * stride, floats};
      floats += checked_product(a.lines * stride, ceil_div(a.k, kSlab));
    }
    for (const Range lines : Chunks{{0, a.lines}, kCopiedLines}) items.emplace_back(index, lines);
  }
  copies_ = Buffer<float>(floats);
  for (Rows& rows : rows_) rows.data = rows.copy_start < 0 ? rows.data : copies_.data() + rows.copy_start;
  for_each_item(executor, lanes_for_elements(executor, floats), std::ssize(items), [&](int, int64_t item) {
    const auto [index, lines] = items[item];
    const Operand& a = term_of(products_[index / 2], index).a;
    const Rows& rows = rows_[index];
    alignas(kCacheLine) float unpaired[kCopiedLines * kSlab];
    const int64_t stride = rows.paired ? kSlab : rows.stride;
    for (const Range depth : Chunks{{0, a.k}, kSlab}) {
      float* out = const_cast<float*>(rows.at(lines.begin, depth.begin));
      float* wide = rows.paired ? unpaired : out;
      OperandReader(a, tiles_).read_lines(lines, depth, wide, stride);
      const int64_t padded = round_up(depth.size(), kMxBlock);
      for (int64_t line = 0; line < lines.size(); ++line, wide += stride, out += rows.stride) {
        std::fill(wide + depth.size(), wide + padded, 0.0f);
        if (rows.paired) tiles_.pairs->pack_row(wide, padded, reinterpret_cast<uint32_t*>(out));
      }
    }
  });
}

void FloatBlocks::multiply(int64_t index, Range step_range, float* sums, float* scratch) const {
  const Block& block = list_[index];
  const Product& product = products_[block.product];
  std::fill_n(sums, block.rows.size() * round_up(block.columns.size(), kStrip), 0.0f);
  for (size_t term = 0; term < (product.second.b ? 2 : 1); ++term) {
    const Rows& a = rows_[2 * block.product + term];
    const Operand& b = *term_of(product, term).b;
    for_each_slab(index, step_range, slab_depth(a, b, block.rows), [&](Range depth) {
      for (const Range columns : Chunks{block.columns, kStrip}) {
        float* strip = sums + sums_offset(block, columns.begin, block.rows.begin);
        multiply_strip({product, a, b, block.rows, columns, depth, strip, scratch});
      }
    });
  }
}

// Where no scratch memory is needed, a long slab makes fewer calls and a longer stream from memory.
int64_t FloatBlocks::slab_depth(const Rows& a, const Operand& b, Range rows) const {
  if (a.paired) return tiles_.pairs->depth;
  const Strips* strips = strips_of(b);
  const bool is_read_once = strips ? strips->is_narrow() && rows.size() <= tiles_.decode_rows
                                   : takes_dots(b) && OperandReader(b, tiles_).view_line(0, 0);
  return is_read_once && a.slab_stride == kSlab ? round_up(b.k + 1, kSlab) : kSlab;
}

void FloatBlocks::multiply_strip(const Step& step) const {
  if (step.a.paired) return multiply_pairs(step);
  const Strips* strips = strips_of(step.b);
  const int64_t strip = step.columns.begin / kStrip;
  const int64_t height = step.rows.size();
  // One tile's rows use each weight once, so widening it first would gain nothing.
  const bool one_tile = height <= tiles_.dense_rows;
  const FloatSlab widened = {step.scratch, DType::kFloat32, kLanes, kStrip};
  if (strips && strips->is_sparse()) {
    tiles_.expand_sparse_halves(strips->sparse_halves(strip, step.depth.begin), step.depth.size(),
                                step.scratch);
    return multiply_dense(step, widened, 0);
  }
  if (strips && strips->is_narrow()) {
    const NarrowRun run = strips->narrow(strip, step.depth);
    if (height > tiles_.decode_rows) {
      tiles_.widen_strip(run, step.scratch);
      return multiply_dense(step, widened, 0);
    }
    return tiles_.narrow_product({step.a.at(step.rows.begin, step.depth.begin), step.a.stride,
                                  static_cast<int>(height), run, step.sums});
  }
  if (strips) {
    const FloatSlab slab = strips->floats(strip, step.depth.begin);
    if (slab.type == DType::kFloat32 || height <= 3 * tiles_.dense_rows)
      return multiply_dense(step, slab, one_tile ? 4096 : kSlab * kStrip * size_of(slab.type));
    tiles_.convert(slab.data, slab.type, step.scratch, DType::kFloat32, step.depth.size() * kStrip);
    return multiply_dense(step, widened, 0);
  }
  const OperandReader reader(step.b, tiles_);
  if (takes_dots(step.b)) return multiply_dots(step);
  const FloatSlab stored = reader.view_slab(step.columns, step.depth);
  if (stored.data && (one_tile || stored.row_starts))
    return multiply_dense(step, stored, 16 * stored.k_stride * size_of(stored.type));
  multiply_dense(step, reader.read_slab(step.columns, step.depth, step.scratch), 0);
}

void FloatBlocks::multiply_dense(const Step& step, const FloatSlab& slab, int64_t prefetch) const {
  // In a copy of A, each band's part of the slab follows the one before.
  const bool prefetches_a = tiles_.prefetches_a && step.a.copy_start >= 0 && step.rows.size() > kMinBlockRows;
  for (const Range band : Chunks{step.rows, tiles_.dense_rows}) {
    const Range depth = step.product.depth(band, step.columns).intersect(step.depth);
    if (depth.empty()) continue;
    tiles_.dense_product(
        {.a = step.a.at(band.begin, depth.begin),
         .lda = step.a.stride,
         .rows = static_cast<int>(band.size()),
         .b = advance(slab.data, slab.type, (depth.begin - step.depth.begin) * slab.k_stride),
         .b_type = slab.type,
         .panel_stride = slab.panel_stride,
         .k_stride = slab.k_stride,
         .panels = static_cast<int>(ceil_div(step.columns.size(), kLanes)),
         .depth = depth.size(),
         .c = step.sums + (band.begin - step.rows.begin) * kStrip,
         .ldc = kStrip,
         .accumulate = true,
         .prefetch = prefetch,
         .next_a = prefetches_a && !prefetch ? step.a.at(band.end, depth.begin) : nullptr,
         .row_starts = slab.row_starts});
    prefetch = 0;
  }
}

void FloatBlocks::multiply_pairs(const Step& step) const {
  const Strips* strips = strips_of(step.b);
  const OperandReader reader(step.b, tiles_);
  uint32_t* b = reinterpret_cast<uint32_t*>(step.scratch + kSlab * kStrip);
  const int panels = static_cast<int>(ceil_div(step.columns.size(), kLanes));
  for (const Range depth : Chunks{step.depth, kSlab}) {
    FloatSlab slab = strips ? strips->floats(step.columns.begin / kStrip, depth.begin)
                            : reader.view_slab(step.columns, depth);
    if (!slab.data) slab = reader.read_slab(step.columns, depth, step.scratch);
    tiles_.pairs->pack_slab(slab.data, slab.type, slab.panel_stride, slab.k_stride, panels, depth.size(),
                            b + (depth.begin - step.depth.begin) / 2 * kStrip);
  }
  const float* a = step.a.at(step.rows.begin, step.depth.begin);
  tiles_.pairs->product({reinterpret_cast<const uint32_t*>(a), step.a.stride,
                         static_cast<int>(step.rows.size()), b, ceil_div(step.depth.size(), 2), step.sums});
}

void FloatBlocks::multiply_dots(const Step& step) const {
  const OperandReader reader(step.b, tiles_);
  for (int64_t column = step.columns.begin; column < step.columns.end; ++column) {
    const void* stored = reader.view_line(column, step.depth.begin);
    if (!stored) reader.read_lines({column, column + 1}, step.depth, step.scratch, 0);
    float* sum = step.sums + column - step.columns.begin;
    for (int64_t row = step.rows.begin; row < step.rows.end; ++row, sum += kStrip) {
      *sum += tiles_.dot(step.a.at(row, step.depth.begin), stored ? stored : step.scratch,
                         stored ? step.b.type : DType::kFloat32, step.depth.size());
    }
  }
}

}  // namespace catlass::cpu
