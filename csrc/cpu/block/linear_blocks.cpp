#include "cpu/block/linear_blocks.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// The k that a float product takes at a time, so that a strip's slab stays in the L2 cache.
constexpr int64_t kSlabDepth = 512;
// For few rows, decoding a slab costs much of the time, so it goes only as far as the L1 cache.
constexpr int64_t kFewRows = 64, kShallowDepth = 128;
// A lane's share of the L3 cache, at a guess.
constexpr int64_t kMostReadAhead = 2 << 20;
// Reading a weight costs about as much as using it for this many rows.
constexpr int64_t kRowsForRead = 16;

}  // namespace

LinearBlocks::LinearBlocks(const LinearArgs& args, Mode mode, bool splits, const Tiles& tiles,
                           const Executor& executor)
    : args_(args), mode_(mode), tiles_(tiles), rows_(args.rows().count()) {
  const int64_t k = args.x.shape[-1];
  int group = 0, bits = 0;
  bool needs_floats = false;
  for (size_t index = 0; index < args.parts.size(); ++index) {
    if (part(index).rotated()) {
      if (!rotated_rows_) rotated_rows_.emplace(args, mode == Mode::kCache, tiles, executor);
      continue;
    }
    if (part(index).quantized()) group = part(index).format.group;
    if (part(index).integers()) bits = std::max(bits, part(index).format.bits);
    needs_floats |= !part(index).integers() || args.compute == Compute::kFp32;
  }
  if (bits && args.compute == Compute::kInt8) {
    if (tiles.bands && mode == Mode::kCache && rows_ >= tiles.bands->fewest_rows[bits / 8]) {
      band_rows_.emplace(args.rows(), group, *tiles.bands, executor);
    } else {
      int8_rows_.emplace(args.rows(), group, tiles, executor);
    }
  }
  if (args.compute == Compute::kInt8Token)
    token_rows_.emplace(args.rows(), splits ? kActivationGroup : k, tiles, executor);
  if (needs_floats) float_rows_.emplace(args.rows(), group ? group : 1, tiles, executor);

  for (size_t index = 0; index < (args.gated ? 1 : args.parts.size()); ++index)
    output_width_ += part(index).n;
  cut(items_for(executor), k * static_cast<int64_t>(sizeof(Int8Group)) / std::max(group, 1), needs_floats);
  steps = ceil_div(k, kActivationGroup);
  sum_floats = block_rows_ * strip_width_ * (args.gated ? 2 : 1);
  scratch_floats = mode == Mode::kCache && needs_floats ? kSlabDepth * strip_width_ : 0;
  if (token_rows_) scratch_floats = block_rows_ * kStrip;
  if (rotated_rows_) scratch_floats = std::max(scratch_floats, rotated_rows_->scratch_floats(block_rows_));
  work = static_cast<double>(rows_ + kRowsForRead) * static_cast<double>(output_width_ * k) *
         (needs_floats ? 4 : 1) * (1 + args.gated);
}

double LinearBlocks::work_of(int64_t block) const {
  const Place place = locate(block);
  return work * static_cast<double>((place.rows.size() + kRowsForRead) * place.columns.size()) /
         static_cast<double>((rows_ + kRowsForRead) * output_width_);
}

int64_t LinearBlocks::count_strips(int64_t width) const {
  int64_t strips = 0;
  for (size_t index = 0; index < (args_.gated ? 1 : args_.parts.size()); ++index)
    strips += ceil_div(part(index).n, width);
  return strips;
}

// Takes the largest blocks that suit the caches, and then smaller ones while threads would get uneven shares.
void LinearBlocks::cut(int64_t items, int64_t int8_row_bytes, bool needs_floats) {
  const int64_t band = band_rows_                    ? kMatrixRows
                       : int8_rows_ || rotated_rows_ ? tiles_.int8_rows
                       : token_rows_                 ? tiles_.exact.rows
                                                     : tiles_.dense_rows;
  // Float rows are used slowly enough to come from further away, and share the cost of decoding the weights.
  // The same goes for a matrix unit's, and for rotated ones.
  const int64_t most =
      needs_floats || band_rows_ || rotated_rows_
          ? kMaxBlockRows
          : std::clamp(kBlockBytes / std::max<int64_t>(int8_row_bytes, 1), kMinBlockRows, kMaxBlockRows);
  int64_t row_blocks = mode_ == Mode::kCache ? ceil_div(rows_, most) : 1;
  // Each new strip upsets the stream from memory, the more so where gate and up take turns. But a second
  // band of rows must still find the strip in its cache.
  const bool streams = mode_ == Mode::kStream && (int8_rows_ || rotated_rows_) && !needs_floats;
  strip_width_ = !streams ? kStrip : rows_ > band ? 2 * kLanes : args_.gated ? 4 * kStrip : 2 * kStrip;
  while (true) {
    block_rows_ = mode_ == Mode::kCache ? round_up(ceil_div(rows_, row_blocks), band) : rows_;
    strips_ = count_strips(strip_width_);
    blocks = ceil_div(rows_, block_rows_) * strips_;
    if (8 * blocks >= 7 * round_up(blocks, items)) return;
    if (mode_ == Mode::kCache && block_rows_ > kMinBlockRows) {
      ++row_blocks;
    } else if (strip_width_ > kLanes && !token_rows_) {
      strip_width_ /= 2;
    } else {
      return;
    }
  }
}

std::vector<Stretch> LinearBlocks::first_of(Range own) const {
  std::vector<Stretch> stretches;
  for (int64_t block = own.begin, bytes = 0; block < own.end && bytes < kMostReadAhead; ++block) {
    const Place place = locate(block);
    for (size_t index = place.part; index <= place.part + args_.gated; ++index) {
      stretches.push_back(
          part(index).stretch({place.columns.begin / kLanes, ceil_div(place.columns.end, kLanes)}));
      bytes += stretches.back().bytes;
    }
  }
  return stretches;
}

LinearBlocks::Place LinearBlocks::locate(int64_t block) const {
  Place place = {piece(rows_, block_rows_, block / strips_), 0, {}, 0};
  int64_t strip = block % strips_;
  for (; strip >= ceil_div(part(place.part).n, strip_width_); ++place.part) {
    strip -= ceil_div(part(place.part).n, strip_width_);
    place.first_column += part(place.part).n;
  }
  place.columns = piece(part(place.part).n, strip_width_, strip);
  place.first_column += place.columns.begin;
  return place;
}

void LinearBlocks::multiply(int64_t block, Range step_range, float* sums, float* scratch) const {
  const Place place = locate(block);
  const Range panels = {place.columns.begin / kLanes, ceil_div(place.columns.end, kLanes)};
  const Range depth = {step_range.begin * kActivationGroup,
                       std::min(step_range.end * kActivationGroup, args_.x.shape[-1])};
  if (depth.empty()) return void(std::fill_n(sums, sum_floats, 0.0f));
  for (size_t index = place.part; index <= place.part + args_.gated; ++index) {
    const Panels& weight = part(index);
    if (weight.rotated()) {
      rotated_rows_->multiply(weight, place.rows, panels, depth, sums, strip_width_, scratch,
                              index == place.part + args_.gated ? output_of(place) : BlockOutput{});
    } else if (token_rows_) {
      multiply_tokens(weight, place.rows, panels, depth, sums, scratch);
    } else if (weight.integers() && band_rows_) {
      const PanelRun run = weight.run(panels, depth);
      tiles_.bands->product({band_rows_->at(place.rows.begin, run.first_group), band_rows_->stride,
                             ceil_div(place.rows.size(), kMatrixRows), run, sums, strip_width_});
    } else if (weight.integers() && int8_rows_) {
      multiply_int8(weight, place.rows, panels, depth, sums);
    } else if (weight.quantized() && mode_ == Mode::kStream) {
      multiply_decoding(weight, place.rows, panels, depth, sums);
    } else {
      multiply_dense(weight, place.rows, panels, depth, sums, scratch);
    }
    sums += block_rows_ * strip_width_;
  }
}

BlockOutput LinearBlocks::output_of(const Place& place) const {
  if (mode_ == Mode::kStream || !args_.y_rows.empty()) return {};
  const DType type = args_.x.dtype;
  const int64_t bytes = size_of(type);
  return {advance(args_.y, type, place.first_column),
          args_.residual ? advance(args_.residual.data, type, place.first_column) : nullptr,
          output_width_ * bytes, place.columns.size() * bytes};
}

void LinearBlocks::multiply_int8(const Panels& weight, Range rows, Range panels, Range depth,
                                 float* sums) const {
  // Two panels stay in the L1 cache while the rows go by.
  const int64_t at_once = mode_ == Mode::kCache ? 2 : panels.size();
  for (int64_t first = 0; first < panels.size(); first += at_once) {
    const PanelRun run =
        weight.run(panels.intersect({panels.begin + first, panels.begin + first + at_once}), depth);
    for (int64_t row = rows.begin; row < rows.end; row += tiles_.int8_rows) {
      const Range band = rows.intersect({row, row + tiles_.int8_rows});
      tiles_.int8_product(
          {int8_rows_->at(band, run.first_group), static_cast<int>(band.size()), run,
           sums + (row - rows.begin) * strip_width_ + first * kLanes, strip_width_,
           row == rows.begin && (mode_ == Mode::kCache || band.size() > tiles_.unaided_rows)});
    }
  }
}

void LinearBlocks::multiply_tokens(const Panels& weight, Range rows, Range panels, Range depth, float* sums,
                                   float* scratch) const {
  float scales[kStrip];
  for (int64_t p = 0; p < panels.size(); ++p)
    tiles_.convert(weight.panel(panels.begin + p), weight.format.header_type, scales + p * kLanes,
                   DType::kFloat32, kLanes);
  int32_t* whole = reinterpret_cast<int32_t*>(scratch);
  token_rows_->multiply(rows, depth, weight.exact(panels, depth.begin), whole, false);
  for (int64_t row = 0; row < rows.size(); ++row) {
    tiles_.scale_integers({panels.size() * kLanes, whole + row * kStrip,
                           token_rows_->excess(rows.begin + row, depth), scales,
                           token_rows_->scales.data()[rows.begin + row], sums + row * kStrip, false});
  }
}

void LinearBlocks::multiply_decoding(const Panels& weight, Range rows, Range panels, Range depth,
                                     float* sums) const {
  const PanelRun run = weight.run(panels, depth);
  for (int64_t row = rows.begin; row < rows.end; row += tiles_.decode_rows) {
    const int height = static_cast<int>(std::min<int64_t>(tiles_.decode_rows, rows.end - row));
    tiles_.decode_product({float_rows_->at(row, depth.begin), float_rows_->stride, height, run,
                           sums + (row - rows.begin) * strip_width_, strip_width_});
  }
}

void LinearBlocks::multiply_dense(const Panels& weight, Range rows, Range panels, Range depth, float* sums,
                                  float* scratch) const {
  const bool is_shallow = weight.quantized() && rows.size() <= kFewRows;
  const int64_t slab_depth = mode_ == Mode::kStream ? depth.size() : is_shallow ? kShallowDepth : kSlabDepth;
  DenseProduct product = {};
  product.lda = float_rows_->stride;
  product.k_stride = kLanes;
  product.panels = static_cast<int>(panels.size());
  product.ldc = strip_width_;
  for (int64_t k = depth.begin; k < depth.end; k += slab_depth) {
    const Range slab = depth.intersect({k, k + slab_depth});
    const void* stored = advance(weight.panel(panels.begin), weight.float_type, k * kLanes);
    product.accumulate = k > depth.begin;
    product.depth = weight.quantized() ? round_up(slab.size(), weight.format.group) : slab.size();
    if (mode_ == Mode::kStream || weight.float_type == DType::kFloat32) {
      product.b = stored;
      product.b_type = weight.float_type;
      product.panel_stride = weight.k * kLanes;
      // The next slab, or after the last one the next strip's first.
      const int64_t ahead = slab.end < depth.end ? slab_depth : panels.size() * weight.k - (k - depth.begin);
      product.prefetch = ahead * kLanes * static_cast<int64_t>(size_of(weight.float_type));
    } else {
      product.b = scratch;
      product.b_type = DType::kFloat32;
      product.panel_stride = product.depth * kLanes;
      if (weight.quantized()) tiles_.widen(weight.run(panels, slab), scratch);
      for (int64_t panel = 0; !weight.quantized() && panel < panels.size(); ++panel) {
        tiles_.convert(advance(stored, weight.float_type, panel * weight.k * kLanes), weight.float_type,
                       scratch + panel * product.panel_stride, DType::kFloat32, product.panel_stride);
      }
    }
    for (int64_t row = rows.begin; row < rows.end; row += tiles_.dense_rows) {
      product.a = float_rows_->at(row, k);
      product.rows = static_cast<int>(std::min<int64_t>(tiles_.dense_rows, rows.end - row));
      product.c = sums + (row - rows.begin) * strip_width_;
      tiles_.dense_product(product);
      product.prefetch = 0;
      // Each of the first bands asks for a panel of the next slab, which may be the next strip's first.
      if (const int64_t turn = (row - rows.begin) / tiles_.dense_rows; is_shallow && turn < panels.size()) {
        const int64_t bytes = weight.format.panel_bytes, own = panels.begin + turn;
        prefetch(
            weight.panel(own) + (slab.end < depth.end ? bytes * slab.end / weight.k : bytes * panels.size()),
            bytes * kShallowDepth / weight.k);
      }
    }
  }
}

void LinearBlocks::finish(int64_t block, const float* sums) const {
  const Place place = locate(block);
  if (args_.y_rows.empty()) return store(place, place.rows, sums);
  for (int64_t row = 0; row < place.rows.size(); ++row) {
    const int64_t target = args_.y_rows[place.rows.begin + row];
    store(place, {target, target + 1}, sums + row * strip_width_);
  }
}

void LinearBlocks::store(const Place& place, Range y_rows, const float* sums) const {
  const DType type = args_.x.dtype;
  const int64_t corner = y_rows.begin * output_width_ + place.first_column;
  const auto offset = [type](const Tensor& tensor, int64_t elements) {
    return tensor ? advance(tensor.data, type, elements) : nullptr;
  };
  tiles_.epilogue({.rows = y_rows.size(),
                   .columns = place.columns.size(),
                   .z = sums,
                   .up = args_.gated ? sums + block_rows_ * strip_width_ : nullptr,
                   .ldz = strip_width_,
                   .alpha = args_.alpha,
                   .bias = offset(args_.bias, place.first_column),
                   .up_bias = args_.gated ? offset(args_.bias, output_width_ + place.first_column) : nullptr,
                   .bias_type = type,
                   .activation = args_.activation,
                   .clamped = args_.clamped ? &*args_.clamped : nullptr,
                   .residual = offset(args_.residual, corner),
                   .y = advance(args_.y, type, corner),
                   .y_type = type,
                   .ldy = output_width_});
}

}  // namespace catlass::cpu
