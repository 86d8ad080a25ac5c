#include "cpu/block/integer_blocks.h"

#include <cstring>
#include <tuple>

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// A slab of codes fills the scratch memory that a slab of floats would.
constexpr int64_t kCodeSlab = kSlab * sizeof(float);
// Rows of A that one item copies.
constexpr int64_t kCopiedRows = 16;
// The sums of so many rows are still in the L1 cache for the epilogue. It is a multiple of every tile's
// height.
constexpr int64_t kFinishedRows = 24;

// The tile takes signed bytes of A, so a uint8 A moves down by this much, along with its zero points.
uint8_t sign_flip(const Operand& a) { return a.type == DType::kUint8 || a.type == DType::kFloat32 ? 128 : 0; }

// Whether two products with zero points have one A, as the projections of attention do.
bool has_same_a(const Product& p, const Product& q) {
  const auto identity = [](const Product& product) {
    const Operand& a = product.term.a;
    return std::tuple(a.data, a.place(0, 0), a.row_stride, a.row_starts, a.lines, a.k, product.a_zero,
                      product.a_step);
  };
  return p.a_zero && identity(p) == identity(q);
}

// One strip's part of a table with an entry for each column. The tile reads whole vectors, so a ragged part
// is padded in `copy`. A null table has `missing` everywhere.
template <class T>
const T* strip_of(const T* table, Range columns, T missing, T* copy) {
  if (table && columns.size() % kLanes == 0) return table + columns.begin;
  std::fill_n(copy, kStrip, missing);
  if (table) std::copy_n(table + columns.begin, columns.size(), copy);
  return copy;
}

// Applies the scales to one strip's exact sums over `depth`, for operands without zero points.
class StripScaler {
 public:
  StripScaler(const ProductArgs& args, const Product& p, const ExactRows& a, Range columns, Range depth)
      : a_(a), depth_(depth) {
    const int64_t block = args.scale_block ? depth.begin / args.scale_block : 0;
    a_scale_ = p.a_scale ? p.a_scale + block : nullptr;
    a_scale_stride_ = args.scale_block ? ceil_div(p.k(), args.scale_block) : 1;
    job_.columns = round_up(columns.size(), kLanes);
    job_.code_offset = p.term.b->code_offset();
    job_.accumulate = args.scale_block > 0;
    if (args.y_type != DType::kInt32)
      job_.b_scale = strip_of(p.b_scale ? p.b_scale + block * p.n() : nullptr, columns, 1.0f, b_scale_);
  }

  // Writes a row of whole vectors: floats, or int32 for an int32 Y. With scales by block, it adds to the row.
  void scale(const Tiles& tiles, int64_t row, const int32_t* sums, void* out) {
    job_.sums = sums;
    job_.out = out;
    job_.row_sum = a_.sum(row, depth_);
    job_.a_scale = a_scale_ ? a_scale_[row * a_scale_stride_] : 1;
    tiles.scale_integers(job_);
  }

 private:
  const ExactRows& a_;
  Range depth_;
  IntegerSums job_ = {};
  const float* a_scale_;
  int64_t a_scale_stride_;
  float b_scale_[kStrip];
};

// Takes the zero points out of one strip's exact sums, and applies the scales. Writes rows of whole vectors.
void remove_zero_points(const ProductArgs& args, const Product& p, const ExactRows& a, const Tiles& tiles,
                        Range rows, Range columns, const int32_t* sums, void* out, int64_t ldo) {
  uint32_t row_sums[kFinishedRows];
  for (int64_t i = 0; i < rows.size(); ++i) row_sums[i] = a.sum(rows.begin + i, {0, p.k()});
  int32_t b_zero[kStrip];
  int32_t b_sums[kStrip];
  float b_scale[kStrip];
  tiles.remove_zero_points(
      {.rows = rows.size(),
       .columns = round_up(columns.size(), kLanes),
       .sums = sums,
       .row_sums = row_sums,
       .a_zero = p.a_zero + rows.begin,
       .a_flip = sign_flip(p.term.a),
       .code_offset = p.term.b->code_offset(),
       .b_zero = strip_of(p.b_zero, columns, 0, b_zero),
       .b_sums = strip_of(p.b_sums, columns, 0, b_sums),
       .b_scale = args.y_type == DType::kInt32 ? nullptr : strip_of(p.b_scale, columns, 1.0f, b_scale),
       .levels = p.z_levels,
       .out = out,
       .ldo = ldo});
}

// Writes the codes of rows that are on Z's levels already.
void write_codes(const Product& p, DType type, const Tiles& tiles, Range rows, Range columns,
                 const float* z) {
  for (int64_t row = rows.begin; row < rows.end; ++row, z += kStrip) {
    uint8_t* y = static_cast<uint8_t*>(p.y) + row * p.ldy + columns.begin;
    tiles.quantize_uint8(z, columns.size(), p.z_levels->step, -p.z_levels->lowest, y);
    if (type == DType::kUint8) continue;
    for (int64_t j = 0; j < columns.size(); ++j) y[j] ^= 128;
  }
}

}  // namespace

IntegerBlocks::IntegerBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                             const Tiles& tiles, const Executor& executor)
    : ProductBlocks(args, products, tiling, args.scale_block ? args.scale_block : kMxBlock, tiles.exact.words,
                    tiles.has_matrix_unit(), tiles, executor) {
  if (args.scale_block) scratch_floats += sum_floats;
  std::vector<std::pair<size_t, Range>> items;
  int64_t longest = 0;
  int64_t elements = 0;
  for (const Product& product : products) {
    if (!rows_.empty() && has_same_a(product, products[rows_.size() - 1])) {
      rows_.push_back(rows_.back());
      continue;
    }
    for (const Range rows : Chunks{{0, product.m()}, kCopiedRows}) items.emplace_back(rows_.size(), rows);
    rows_.push_back(std::make_shared<ExactRows>(
        product.m(), product.k(), args.scale_block ? args.scale_block : product.k(),
        product.term.b->type == DType::kInt4 ? tiles.exact_nibbles : tiles.exact));
    longest = std::max(longest, product.k());
    elements += product.m() * product.k() * (product.term.a.type == DType::kFloat32 ? 2 : 1);
  }
  const int lanes = lanes_for_elements(executor, elements / 4);
  const LaneBuffer<uint8_t> scratch(lanes, kCopiedRows * longest);
  for_each_item(executor, lanes, std::ssize(items), [&](int lane, int64_t item) {
    copy_rows(items[item].first, items[item].second, scratch[lane]);
  });
}

void IntegerBlocks::copy_rows(size_t product, Range rows, uint8_t* scratch) const {
  const Product& p = products_[product];
  const Operand& a = p.term.a;
  if (a.type == DType::kFloat32) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      tiles_.quantize_uint8(static_cast<const float*>(a.data) + a.place(row, 0), a.k, p.a_step,
                            static_cast<float>(p.a_zero[row]), scratch);
      rows_[product]->set(row, scratch, sign_flip(a));
    }
    return;
  }
  const bool has_plain_rows = bits_of(a.type) == 8 && !a.k_first && !a.run;
  if (!has_plain_rows) OperandReader(a, tiles_).read_code_lines(rows, {0, a.k}, scratch, a.k);
  for (int64_t row = rows.begin; row < rows.end; ++row, scratch += a.k)
    rows_[product]->set(row, has_plain_rows ? advance(a.data, a.type, a.place(row, 0)) : scratch,
                        sign_flip(a));
}

void IntegerBlocks::multiply(int64_t index, Range step_range, float* sums, float* scratch) const {
  const Block& block = list_[index];
  const Product& product = products_[block.product];
  std::memset(sums, 0, block.rows.size() * round_up(block.columns.size(), kStrip) * sizeof(float));
  uint8_t* codes = reinterpret_cast<uint8_t*>(scratch);
  const Strips* strips = strips_of(*product.term.b);
  // Packed bytes need no scratch memory, and their tile is fastest over a long K.
  const bool is_read_in_place =
      strips && (strips->is_sparse() ? skips_zeros(block) : !strips->holds_nibbles());
  const int64_t slab_depth = is_read_in_place && tiling_.strips == 1 ? 4 * kCodeSlab : kCodeSlab;
  for_each_slab(index, step_range, args_.scale_block ? args_.scale_block : slab_depth, [&](Range depth) {
    for (const Range columns : Chunks{block.columns, kStrip}) {
      float* strip = sums + sums_offset(block, columns.begin, block.rows.begin);
      if (!args_.scale_block) {
        multiply_strip(block, columns, depth, reinterpret_cast<int32_t*>(strip), codes);
        continue;
      }
      // Each block of K is summed by itself, and then scaled and added.
      int32_t* exact = reinterpret_cast<int32_t*>(scratch + kSlab * kStrip);
      std::fill_n(exact, block.rows.size() * kStrip, 0);
      for (const Range slab : Chunks{depth, slab_depth}) multiply_strip(block, columns, slab, exact, codes);
      StripScaler scaler(args_, product, *rows_[block.product], columns, depth);
      for (int64_t i = 0; i < block.rows.size(); ++i)
        scaler.scale(tiles_, block.rows.begin + i, exact + i * kStrip, strip + i * kStrip);
    }
  });
}

void IntegerBlocks::multiply_strip(const Block& block, Range columns, Range depth, int32_t* sums,
                                   uint8_t* scratch) const {
  const Operand& b = *products_[block.product].term.b;
  const Strips* strips = strips_of(b);
  const int64_t strip = columns.begin / kStrip;
  const int panels = static_cast<int>(ceil_div(columns.size(), kLanes));
  ExactPanels codes = {scratch, kCodeSlab * kLanes, panels};
  if (!strips) {
    for (const Range slab : Chunks{depth, kSlab}) {
      OperandReader(b, tiles_).read_code_panels(columns, slab, scratch + (slab.begin - depth.begin) * kLanes,
                                                codes.panel_bytes);
    }
  } else if (strips->is_sparse()) {
    const SparseRun run = strips->sparse(strip, panels, depth);
    if (skips_zeros(block)) return multiply_sparse(block, run, depth, sums);
    tiles_.expand_sparse(run, scratch, codes.panel_bytes);
  } else if (strips->holds_nibbles()) {
    for (int panel = 0; panel < panels; ++panel)
      tiles_.widen_nibbles(strips->integers(strip, depth.begin) + panel * strips->panel_bytes(),
                           ceil_div(depth.size(), 8), scratch + panel * codes.panel_bytes);
  } else {
    codes = ExactPanels::packed(strips->integers(strip, depth.begin), strips->panel_bytes(), panels);
  }
  rows_[block.product]->multiply(block.rows, depth, codes, sums, true);
}

void IntegerBlocks::compute(int64_t index, float* sums, float* scratch) const {
  const Block& block = list_[index];
  const Product& p = products_[block.product];
  const Strips* strips = strips_of(*p.term.b);
  const bool has_plain_bytes = strips && !strips->is_sparse() && !strips->holds_nibbles();
  if (!has_plain_bytes || !p.b_zero || p.k() == 0 || tiles_.has_matrix_unit())
    return BlockGrid::compute(index, sums, scratch);
  // A few rows at a time go through all of K and the epilogue, whose stores then drain during the next rows.
  const ExactRows& a = *rows_[block.product];
  const int64_t y_bytes = size_of(args_.y_type);
  int32_t* exact = reinterpret_cast<int32_t*>(sums);
  for (const Range columns : Chunks{block.columns, kStrip}) {
    ExactPanels b = ExactPanels::packed(strips->integers(columns.begin / kStrip, 0), strips->panel_bytes(),
                                        static_cast<int>(ceil_div(columns.size(), kLanes)));
    const BlockOutput output = {advance(p.y, args_.y_type, columns.begin),
                                p.residual ? advance(p.residual, args_.y_type, columns.begin) : nullptr,
                                p.ldy * y_bytes, columns.size() * y_bytes};
    for (const Range rows : Chunks{block.rows, kFinishedRows}) {
      a.multiply(rows, {0, p.k()}, b, exact, false, output);
      finish_rows(block, rows, columns, exact);
      b.is_in_memory = false;
      b.prefetch = {};
    }
  }
}

void IntegerBlocks::multiply_sparse(const Block& block, const SparseRun& run, Range depth,
                                    int32_t* sums) const {
  const ExactRows& a = *rows_[block.product];
  const Operand& b = *products_[block.product].term.b;
  tiles_.sparse_product({reinterpret_cast<const int8_t*>(a.at(block.rows.begin, depth.begin)), 4 * a.stride,
                         static_cast<int>(block.rows.size()), run, sums});
  // This tile multiplies signed values, but `finish` takes the code offset out. The first slab puts it in.
  for (int64_t row = block.rows.begin; depth.begin == 0 && row < block.rows.end; ++row, sums += kStrip) {
    const uint32_t excess = b.code_offset() * a.sum(row, {0, b.k});
    for (int j = 0; j < kStrip; ++j) sums[j] = static_cast<int32_t>(sums[j] + excess);
  }
}

void IntegerBlocks::add(float* sums, const float* more) const {
  if (args_.scale_block) return BlockGrid::add(sums, more);
  for (int64_t i = 0; i < sum_floats; ++i)
    reinterpret_cast<uint32_t*>(sums)[i] += reinterpret_cast<const uint32_t*>(more)[i];
}

void IntegerBlocks::finish(int64_t index, const float* sums) const {
  // With scales by block, `multiply` has already turned the sums into floats.
  if (args_.scale_block) return write_block(index, sums, /*applies_scales=*/false);
  const Block& block = list_[index];
  const int64_t rows_at_once = products_[block.product].b_zero ? kFinishedRows : kWrittenRows;
  for (const Range columns : Chunks{block.columns, kStrip}) {
    for (const Range rows : Chunks{block.rows, rows_at_once}) {
      prefetch_output(products_[block.product], rows, columns);
      finish_rows(block, rows, columns,
                  reinterpret_cast<const int32_t*>(sums) + sums_offset(block, columns.begin, rows.begin));
    }
  }
}

void IntegerBlocks::finish_rows(const Block& block, Range rows, Range columns, const int32_t* sums) const {
  const Product& p = products_[block.product];
  const bool has_epilogue = bits_of(args_.y_type) != 32 || args_.activation != Activation::kNone ||
                            p.alpha != 1 || p.c || p.bias || p.row_bias || p.out_scale || p.residual;
  // The tiles write whole vectors, so only those can go straight to Y.
  const bool is_staged = has_epilogue || columns.size() % kLanes != 0;
  alignas(kCacheLine) float staged[kFinishedRows * kStrip];
  uint32_t* y = has_epilogue ? nullptr : static_cast<uint32_t*>(p.y) + rows.begin * p.ldy + columns.begin;
  uint32_t* out = is_staged ? reinterpret_cast<uint32_t*>(staged) : y;
  const int64_t ldo = is_staged ? kStrip : p.ldy;
  if (p.b_zero) {
    remove_zero_points(args_, p, *rows_[block.product], tiles_, rows, columns, sums, out, ldo);
  } else {
    StripScaler scaler(args_, p, *rows_[block.product], columns, {0, p.k()});
    for (int64_t i = 0; i < rows.size(); ++i)
      scaler.scale(tiles_, rows.begin + i, sums + i * kStrip, out + i * ldo);
  }
  if (p.z_levels && bits_of(args_.y_type) == 8)
    return write_codes(p, args_.y_type, tiles_, rows, columns, staged);
  if (has_epilogue) return write_rows(p, rows, columns, staged);
  for (int64_t i = 0; i < rows.size(); ++i, y += p.ldy) {
    if (is_staged) std::memcpy(y, staged + i * kStrip, 4 * columns.size());
    for (int64_t j = 0; p.integer_bias && j < columns.size(); ++j) y[j] += p.integer_bias[columns.begin + j];
  }
}

}  // namespace catlass::cpu
