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
    for (int64_t item = 0; item * kCopiedLines < a.lines; ++item)
      items.emplace_back(index, piece(a.lines, kCopiedLines, item));
  }
  copies_ = Buffer<float>(floats);
  for (Rows& rows : rows_) rows.data = rows.copy_start < 0 ? rows.data : copies_.data() + rows.copy_start;
  for_each_item(executor, lanes_for_elements(executor, floats), std::ssize(items), [&](int, int64_t item) {
    const auto [index, lines] = items[item];
    const Operand& a = term_of(products_[index / 2], index).a;
    const Rows& rows = rows_[index];
    alignas(kCacheLine) float unpaired[kCopiedLines * kSlab];
    const int64_t stride = rows.paired ? kSlab : rows.stride;
    for (int64_t slab = 0; slab * kSlab < a.k; ++slab) {
      const Range depth = piece(a.k, kSlab, slab);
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

void FloatBlocks::multiply(int64_t block, Range step_range, float* sums, float* scratch) const {
  const Block& own = list_[block];
  const Product& product = products_[own.product];
  std::fill_n(sums, own.rows.size() * round_up(own.columns.size(), kStrip), 0.0f);
  for (size_t index = 0; index < (product.second.b ? 2 : 1); ++index) {
    const Rows& a = rows_[2 * own.product + index];
    for_each_slab(block, step_range, slab_depth(a, *term_of(product, index).b, own.rows), [&](Range depth) {
      for (int64_t first = own.columns.begin; first < own.columns.end; first += kStrip) {
        multiply_strip({product, a, *term_of(product, index).b, own.rows,
                        own.columns.intersect({first, first + kStrip}), depth,
                        sums + sums_offset(own, first, own.rows.begin), scratch});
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
  const int64_t strip = step.columns.begin / kStrip, height = step.rows.size();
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
  if (const FloatSlab slab = reader.view_slab(step.columns, step.depth); slab.data && one_tile)
    return multiply_dense(step, slab, 16 * slab.k_stride * size_of(slab.type));
  if (const FloatSlab slab = reader.view_listed(step.columns, step.depth); slab.data)
    return multiply_dense(step, slab, 0);
  multiply_dense(step, reader.read_slab(step.columns, step.depth, step.scratch), 0);
}

void FloatBlocks::multiply_dense(const Step& step, const FloatSlab& slab, int64_t prefetch) const {
  // In a copy of A, each band's part of the slab follows the one before.
  const bool fetches_rows = tiles_.fetches_rows && step.a.copy_start >= 0 && step.rows.size() > kMinBlockRows;
  for (int64_t row = step.rows.begin; row < step.rows.end; row += tiles_.dense_rows) {
    const Range band = step.rows.intersect({row, row + tiles_.dense_rows});
    const Range depth = step.product.depth(band, step.columns).intersect(step.depth);
    if (depth.empty()) continue;
    tiles_.dense_product(
        {.a = step.a.at(row, depth.begin),
         .lda = step.a.stride,
         .rows = static_cast<int>(band.size()),
         .b = advance(slab.data, slab.type, (depth.begin - step.depth.begin) * slab.k_stride),
         .b_type = slab.type,
         .panel_stride = slab.panel_stride,
         .k_stride = slab.k_stride,
         .panels = static_cast<int>(ceil_div(step.columns.size(), kLanes)),
         .depth = depth.size(),
         .c = step.sums + (row - step.rows.begin) * kStrip,
         .ldc = kStrip,
         .accumulate = true,
         .prefetch = prefetch,
         .later_a = fetches_rows && !prefetch ? step.a.at(band.end, depth.begin) : nullptr,
         .row_starts = slab.row_starts});
    prefetch = 0;
  }
}

void FloatBlocks::multiply_pairs(const Step& step) const {
  const Strips* strips = strips_of(step.b);
  const OperandReader reader(step.b, tiles_);
  uint32_t* b = reinterpret_cast<uint32_t*>(step.scratch + kSlab * kStrip);
  const int panels = static_cast<int>(ceil_div(step.columns.size(), kLanes));
  for (int64_t k = step.depth.begin; k < step.depth.end; k += kSlab) {
    const Range depth = step.depth.intersect({k, k + kSlab});
    FloatSlab slab =
        strips ? strips->floats(step.columns.begin / kStrip, k) : reader.view_slab(step.columns, depth);
    if (!slab.data) slab = reader.read_slab(step.columns, depth, step.scratch);
    tiles_.pairs->pack_slab(slab.data, slab.type, slab.panel_stride, slab.k_stride, panels, depth.size(),
                            b + (k - step.depth.begin) / 2 * kStrip);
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

void FloatBlocks::finish(int64_t block, const float* sums) const {
  const Block& own = list_[block];
  const Product& product = products_[own.product];
  for (int64_t first = own.columns.begin; first < own.columns.end; first += kStrip) {
    const Range columns = own.columns.intersect({first, first + kStrip});
    for (int64_t row = own.rows.begin; row < own.rows.end; row += kWrittenRows) {
      const Range rows = own.rows.intersect({row, row + kWrittenRows});
      const float* z = sums + sums_offset(own, first, row);
      float scaled[kWrittenRows * kStrip];
      const bool scales = product.a_scale || product.b_scale;
      for (int64_t i = 0; scales && i < rows.size(); ++i) {
        const float by_row = product.a_scale ? product.a_scale[row + i] : 1;
        for (int64_t j = 0; j < columns.size(); ++j)
          scaled[i * kStrip + j] =
              z[i * kStrip + j] * (product.b_scale ? product.b_scale[first + j] : 1) * by_row;
      }
      write_rows(product, rows, columns, scales ? scaled : z);
    }
  }
}

}  // namespace catlass::cpu
