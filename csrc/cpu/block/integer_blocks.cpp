#include "cpu/block/integer_blocks.h"

#include <cstring>

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// A slab of codes fills the scratch memory that a slab of floats would.
constexpr int64_t kCodeSlab = kSlab * sizeof(float);
// Rows of A that one item copies.
constexpr int64_t kCopiedRows = 16;

// The tile takes signed bytes of A, so a uint8 A moves down by this much, along with its zero points.
uint8_t sign_flip(const Operand& a) { return a.type == DType::kUint8 ? 128 : 0; }

// One strip's part of a table with an entry for each column. The tile reads whole vectors, so a ragged part
// is padded in `copy`. A null table has `missing` everywhere.
template <class T>
const T* strip_of(const T* table, Range columns, T missing, T* copy) {
  if (table && columns.size() % kLanes == 0) return table + columns.begin;
  std::fill_n(copy, kStrip, missing);
  if (table) std::copy_n(table + columns.begin, columns.size(), copy);
  return copy;
}

// Takes the zero points out of one strip's exact sums over `depth`, and applies the scales.
class StripScaler {
 public:
  StripScaler(const ProductArgs& args, const Product& p, const ExactRows& a, Range columns, Range depth)
      : product_(p), a_(a), depth_(depth) {
    const int64_t block = args.scale_block ? depth.begin / args.scale_block : 0;
    a_scale_ = p.a_scale ? p.a_scale + block : nullptr;
    a_scale_stride_ = args.scale_block ? ceil_div(p.k(), args.scale_block) : 1;
    job_.columns = round_up(columns.size(), kLanes);
    job_.code_offset = p.term.b->code_offset();
    job_.accumulate = args.scale_block > 0;
    if (args.y_type != DType::kInt32)
      job_.b_scale = strip_of(p.b_scale ? p.b_scale + block * p.n() : nullptr, columns, 1.0f, b_scale_);
    if (!p.b_zero) return;
    job_.b_zero = strip_of(reinterpret_cast<const uint32_t*>(p.b_zero), columns, 0u, b_zero_);
    job_.b_sums = strip_of(reinterpret_cast<const uint32_t*>(p.b_sums), columns, 0u, b_sums_);
  }

  // Writes a row of whole vectors: floats, or int32 for an int32 Y. With scales by block, it adds to the row.
  void scale(const Tiles& tiles, int64_t row, const int32_t* sums, void* out) {
    job_.sums = sums;
    job_.out = out;
    job_.row_sum = a_.sum(row, depth_);
    job_.a_scale = a_scale_ ? a_scale_[row * a_scale_stride_] : 1;
    if (product_.a_zero) job_.a_zero = product_.a_zero[row] - sign_flip(product_.term.a);
    tiles.scale_integers(job_);
  }

 private:
  const Product& product_;
  const ExactRows& a_;
  Range depth_;
  IntegerSums job_ = {};
  const float* a_scale_;
  int64_t a_scale_stride_;
  float b_scale_[kStrip];
  uint32_t b_zero_[kStrip];
  uint32_t b_sums_[kStrip];
};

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
    for (const Range rows : Chunks{{0, product.m()}, kCopiedRows}) items.emplace_back(rows_.size(), rows);
    rows_.emplace_back(product.m(), product.k(), args.scale_block ? args.scale_block : product.k(),
                       product.term.b->type == DType::kInt4 ? tiles.exact_nibbles : tiles.exact);
    longest = std::max(longest, product.k());
    elements += product.m() * product.k();
  }
  const int lanes = lanes_for_elements(executor, elements / 4);
  const LaneBuffer<uint8_t> scratch(lanes, kCopiedRows * longest);
  for_each_item(executor, lanes, std::ssize(items), [&](int lane, int64_t item) {
    copy_rows(items[item].first, items[item].second, scratch[lane]);
  });
}

void IntegerBlocks::copy_rows(size_t product, Range rows, uint8_t* scratch) const {
  const Operand& a = products_[product].term.a;
  const bool has_plain_rows = bits_of(a.type) == 8 && !a.k_first && !a.run;
  if (!has_plain_rows) OperandReader(a, tiles_).read_code_lines(rows, {0, a.k}, scratch, a.k);
  for (int64_t row = rows.begin; row < rows.end; ++row, scratch += a.k)
    rows_[product].set(row, has_plain_rows ? advance(a.data, a.type, a.place(row, 0)) : scratch,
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
      StripScaler scaler(args_, product, rows_[block.product], columns, depth);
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
  rows_[block.product].multiply(block.rows, depth, codes, sums, true);
}

void IntegerBlocks::multiply_sparse(const Block& block, const SparseRun& run, Range depth,
                                    int32_t* sums) const {
  const ExactRows& a = rows_[block.product];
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
  for (const Range columns : Chunks{block.columns, kStrip})
    finish_strip(
        block, columns,
        reinterpret_cast<const int32_t*>(sums) + sums_offset(block, columns.begin, block.rows.begin));
}

void IntegerBlocks::finish_strip(const Block& block, Range columns, const int32_t* sums) const {
  const Product& p = products_[block.product];
  StripScaler scaler(args_, p, rows_[block.product], columns, {0, p.k()});
  const bool has_epilogue = bits_of(args_.y_type) != 32 || args_.activation != Activation::kNone ||
                            p.alpha != 1 || p.c || p.bias || p.row_bias || p.out_scale;
  alignas(kCacheLine) float scaled[kWrittenRows * kStrip];
  for (const Range rows : Chunks{block.rows, kWrittenRows}) {
    if (!has_epilogue) prefetch_output(p, rows, columns);
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kStrip) {
      float* staged = scaled + (row - rows.begin) * kStrip;
      if (has_epilogue) {
        scaler.scale(tiles_, row, sums, staged);
        continue;
      }
      // The tile writes whole vectors, so only those can go straight to Y.
      uint32_t* y = static_cast<uint32_t*>(p.y) + row * p.ldy + columns.begin;
      const bool is_ragged = columns.size() % kLanes != 0;
      scaler.scale(tiles_, row, sums, is_ragged ? static_cast<void*>(staged) : y);
      if (is_ragged) std::memcpy(y, staged, 4 * columns.size());
      for (int64_t j = 0; p.integer_bias && j < columns.size(); ++j)
        y[j] += p.integer_bias[columns.begin + j];
    }
    if (has_epilogue) write_rows(p, rows, columns, scaled);
  }
}

}  // namespace catlass::cpu
