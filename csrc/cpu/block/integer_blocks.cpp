#include "cpu/block/integer_blocks.h"

#include <cstring>

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// A slab of codes fills the scratch memory that a slab of floats would.
constexpr int64_t kCodeSlab = kSlab * sizeof(float);
constexpr int64_t kCopiedLines = 16, kRowsAhead = 8;

}  // namespace

IntegerBlocks::IntegerBlocks(const ProductArgs& args, std::span<const Product> products, const Tiling& tiling,
                             const Tiles& tiles, const Executor& executor)
    : ProductBlocks(args, products, tiling, args.scale_block ? args.scale_block : kMxBlock, tiles.exact.words,
                    tiles.has_matrix_unit(), tiles, executor) {
  if (args.scale_block) scratch_floats += sum_floats;
  std::vector<std::pair<size_t, Range>> items;
  int64_t longest = 0, elements = 0;
  for (const Product& product : products) {
    for (int64_t item = 0; item * kCopiedLines < product.m(); ++item)
      items.emplace_back(rows_.size(), piece(product.m(), kCopiedLines, item));
    rows_.emplace_back(product.m(), product.k(), args.scale_block ? args.scale_block : product.k(),
                       product.term.b->type == DType::kInt4 ? tiles.exact_nibbles : tiles.exact);
    longest = std::max(longest, product.k());
    elements += product.m() * product.k();
  }
  const int lanes = lanes_for_elements(executor, elements / 4);
  const LaneBuffer<uint8_t> codes(lanes, kCopiedLines * longest);
  for_each_item(executor, lanes, std::ssize(items), [&](int lane, int64_t item) {
    const auto [index, lines] = items[item];
    const Operand& a = products[index].term.a;
    OperandReader(a, tiles).read_code_lines(lines, {0, a.k}, codes[lane], a.k);
    for (int64_t line = 0; line < lines.size(); ++line)
      rows_[index].set(lines.begin + line, codes[lane] + line * a.k);
  });
}

void IntegerBlocks::multiply(int64_t block, Range step_range, float* sums, float* scratch) const {
  const Block& own = list_[block];
  std::memset(sums, 0, own.rows.size() * round_up(own.columns.size(), kStrip) * sizeof(float));
  int32_t* one_block = reinterpret_cast<int32_t*>(scratch + kSlab * kStrip);
  const Strips* strips = strips_of(*products_[own.product].term.b);
  // Packed bytes need no scratch memory, and their tile is fastest over a long K.
  const bool is_read_in_place = strips && (strips->is_sparse() ? skips_zeros(own) : !strips->holds_nibbles());
  const int64_t size = is_read_in_place && tiling_.strips == 1 ? 4 * kCodeSlab : kCodeSlab;
  for_each_slab(block, step_range, args_.scale_block ? args_.scale_block : size, [&](Range depth) {
    for (int64_t first = own.columns.begin; first < own.columns.end; first += kStrip) {
      const Range columns = own.columns.intersect({first, first + kStrip});
      float* strip = sums + sums_offset(own, first, own.rows.begin);
      int32_t* whole = args_.scale_block ? one_block : reinterpret_cast<int32_t*>(strip);
      if (args_.scale_block) std::fill_n(whole, own.rows.size() * kStrip, 0);
      for (int64_t k = depth.begin; k < depth.end; k += size)
        multiply_strip(own, columns, depth.intersect({k, k + size}), whole,
                       reinterpret_cast<uint8_t*>(scratch));
      if (args_.scale_block) scale(own, own.rows, columns, depth, whole, strip, kStrip, true);
    }
  });
}

void IntegerBlocks::multiply_strip(const Block& block, Range columns, Range depth, int32_t* sums,
                                   uint8_t* scratch) const {
  const Operand& b = *products_[block.product].term.b;
  const Strips* strips = strips_of(b);
  const int panels = static_cast<int>(ceil_div(columns.size(), kLanes));
  ExactPanels codes = {scratch, kCodeSlab * kLanes, panels, false};
  if (strips && strips->is_sparse()) {
    const SparseRun run = strips->sparse(columns.begin / kStrip, panels, depth);
    if (skips_zeros(block)) return multiply_sparse(block, run, depth, sums);
    tiles_.expand_sparse(run, scratch, codes.panel_bytes);
  } else if (strips && !strips->holds_nibbles()) {
    codes = {strips->integers(columns.begin / kStrip, depth.begin), strips->panel_bytes(), panels, true};
  } else if (strips) {
    const uint8_t* nibbles = strips->integers(columns.begin / kStrip, depth.begin);
    for (int panel = 0; panel < panels; ++panel)
      tiles_.widen_nibbles(nibbles + panel * strips->panel_bytes(), ceil_div(depth.size(), 8),
                           scratch + panel * codes.panel_bytes);
  } else {
    const OperandReader reader(b, tiles_);
    for (int64_t k = depth.begin; k < depth.end; k += kSlab)
      reader.read_code_panels(columns, depth.intersect({k, k + kSlab}), scratch + (k - depth.begin) * kLanes,
                              codes.panel_bytes);
  }
  rows_[block.product].multiply(block.rows, depth, codes, sums, true);
}

void IntegerBlocks::multiply_sparse(const Block& block, const SparseRun& run, Range depth,
                                    int32_t* sums) const {
  const ExactRows& a = rows_[block.product];
  tiles_.sparse_product(
      {a.codes(block.rows.begin, depth.begin), 4 * a.stride, static_cast<int>(block.rows.size()), run, sums});
  // `finish` takes out what the dense tile adds over all of K, so one slab puts that in.
  for (int64_t row = block.rows.begin; depth.begin == 0 && row < block.rows.end; ++row, sums += kStrip) {
    const uint32_t excess = a.excess(row, {0, products_[block.product].k()});
    for (int j = 0; j < kStrip; ++j) sums[j] = static_cast<int32_t>(sums[j] + excess);
  }
}

void IntegerBlocks::scale(const Block& block, Range rows, Range columns, Range depth, const int32_t* sums,
                          float* out, int64_t stride, bool accumulate) const {
  const Product& product = products_[block.product];
  const int64_t size = args_.scale_block, index = size ? depth.begin / size : 0,
                count = size ? ceil_div(product.k(), size) : 1;
  float b_scale[kStrip];
  std::fill_n(b_scale, kStrip, 1.0f);
  if (product.b_scale)
    std::copy_n(product.b_scale + index * product.n() + columns.begin, columns.size(), b_scale);
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += kStrip, out += stride) {
    if (stride > kStrip && row + kRowsAhead < rows.end)
      prefetch(out + kRowsAhead * stride, columns.size() * sizeof(float));
    tiles_.scale_integers({round_up(columns.size(), kLanes), sums, rows_[block.product].excess(row, depth),
                           b_scale, product.a_scale ? product.a_scale[row * count + index] : 1.0f, out,
                           accumulate});
  }
}

void IntegerBlocks::add(float* sums, const float* more) const {
  if (args_.scale_block) return BlockGrid::add(sums, more);
  for (int64_t i = 0; i < sum_floats; ++i)
    reinterpret_cast<uint32_t*>(sums)[i] += reinterpret_cast<const uint32_t*>(more)[i];
}

bool IntegerBlocks::is_only_scaled(const Product& product) const {
  return args_.y_type == DType::kFloat32 && !args_.scale_block && args_.activation == Activation::kNone &&
         product.alpha == 1 && !product.c && !product.bias && !product.row_bias && !product.out_scale &&
         product.n() % kLanes == 0;
}

void IntegerBlocks::finish(int64_t block, const float* sums) const {
  const Block& own = list_[block];
  const Product& product = products_[own.product];
  alignas(kCacheLine) float scaled[kLanes * kStrip];
  for (int64_t first = own.columns.begin; first < own.columns.end; first += kStrip) {
    const Range columns = own.columns.intersect({first, first + kStrip});
    for (int64_t row = own.rows.begin; row < own.rows.end; ++row) {
      const float* z = sums + sums_offset(own, first, row);
      const int32_t* whole = reinterpret_cast<const int32_t*>(z);
      if (args_.y_type == DType::kInt32) {
        const uint32_t excess = rows_[own.product].excess(row, {0, product.k()});
        int32_t* y = static_cast<int32_t*>(product.y) + row * product.ldy;
        for (int64_t j = columns.begin; j < columns.end; ++j)
          y[j] = static_cast<int32_t>(whole[j - first] - excess +
                                      (product.whole_bias ? product.whole_bias[j] : 0));
        continue;
      }
      if (is_only_scaled(product)) {
        scale(own, own.rows, columns, {0, product.k()}, whole,
              static_cast<float*>(product.y) + row * product.ldy + first, product.ldy, false);
        break;
      }
      const int64_t in_band = (row - own.rows.begin) % kLanes;
      if (!args_.scale_block && in_band == 0)
        scale(own, own.rows.intersect({row, row + kLanes}), columns, {0, product.k()}, whole, scaled, kStrip,
              false);
      if (in_band % kWrittenRows == 0)
        write_rows(product, own.rows.intersect({row, row + kWrittenRows}), columns,
                   args_.scale_block ? z : scaled + in_band * kStrip);
    }
  }
}

}  // namespace catlass::cpu
