#include "cpu/block/linear_blocks.h"

#include <numeric>

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// A lane's share of the L3 cache, at a guess.
constexpr int64_t kMostReadAhead = 2 << 20;
// Reading a weight costs about as much as using it for this many rows.
constexpr int64_t kRowsForRead = 16;
// The sums of so few bands are still in the L1 cache for the epilogue, whose stores drain during the next
// bands.
constexpr int64_t kBandsAtOnce = 4;

}  // namespace

LinearBlocks::LinearBlocks(const LinearRun& run)
    : run_(run), args_(run.args), activations_(prepare_activations(run_)), rows_(run.rows()) {
  // The blocks must suit the activations of every part.
  const std::span forms(activations_.data(), args_.parts.size());
  int64_t band = 1;
  int64_t most_rows = 0;
  int64_t narrowest_strip = kLanes;
  int cost = 0;
  bool has_wide_strips = run.streams;
  bool has_one_band = true;
  bool goes_band_by_band = true;
  for (const auto& form : forms) {
    band = std::lcm(band, form->band);
    most_rows = std::max(most_rows, form->most_rows);
    cost = std::max(cost, form->cost);
    has_wide_strips &= form->streams_wide_strips;
    has_one_band &= rows_ <= form->band;
    goes_band_by_band &= form->goes_band_by_band;
    strip_width_ = std::min(strip_width_, form->strip_width);
    if (form->needs_whole_strips) narrowest_strip = kStrip;
  }
  // Each new strip interrupts the stream from memory, the more so where gate and up take turns. But a second
  // band of rows must still find the strip in its cache.
  if (has_wide_strips) strip_width_ = !has_one_band ? 2 * kLanes : args_.gated ? 4 * kStrip : 2 * kStrip;
  cut(band, most_rows, narrowest_strip);
  rows_at_once_ = goes_band_by_band ? kBandsAtOnce * band : block_rows_;
  for (size_t part = 0; part < args_.parts.size(); part += parts_in_block())
    output_width_ += run.weight(part).n;
  for (const auto& form : forms) scratch_floats = std::max(scratch_floats, form->scratch_floats(block_rows_));
  // Gate and up then take turns, so each keeps its own scratch.
  if (args_.gated && rows_at_once_ < block_rows_) up_scratch_ = scratch_floats;
  scratch_floats += up_scratch_;
  steps = ceil_div(run.k(), kActivationGroup);
  sum_floats = block_rows_ * strip_width_ * parts_in_block();
  work = static_cast<double>(rows_ + kRowsForRead) * static_cast<double>(output_width_ * run.k()) * cost *
         parts_in_block();
}

// Takes the largest blocks that suit the caches, and then smaller ones while threads would get uneven shares.
void LinearBlocks::cut(int64_t band, int64_t most_rows, int64_t narrowest_strip) {
  const int64_t items = items_for(run_.executor);
  int64_t row_blocks = ceil_div(rows_, most_rows);
  while (true) {
    block_rows_ = run_.streams ? rows_ : round_up(ceil_div(rows_, row_blocks), band);
    strips_ = 0;
    for (size_t part = 0; part < args_.parts.size(); part += parts_in_block())
      strips_ += ceil_div(run_.weight(part).n, strip_width_);
    blocks = ceil_div(rows_, block_rows_) * strips_;
    if (8 * blocks >= 7 * round_up(blocks, items)) return;
    if (!run_.streams && block_rows_ > std::max(kMinBlockRows, band)) {
      ++row_blocks;
    } else if (strip_width_ > narrowest_strip) {
      strip_width_ /= 2;
    } else {
      return;
    }
  }
}

LinearBlocks::Block LinearBlocks::locate(int64_t index) const {
  Block block = {piece(rows_, block_rows_, index / strips_), 0, {}, 0};
  int64_t strip = index % strips_;
  for (; strip >= ceil_div(run_.weight(block.part).n, strip_width_); ++block.part) {
    strip -= ceil_div(run_.weight(block.part).n, strip_width_);
    block.first_column += run_.weight(block.part).n;
  }
  block.columns = piece(run_.weight(block.part).n, strip_width_, strip);
  block.first_column += block.columns.begin;
  return block;
}

double LinearBlocks::work_of(int64_t index) const {
  const Block block = locate(index);
  return work * static_cast<double>((block.rows.size() + kRowsForRead) * block.columns.size()) /
         static_cast<double>((rows_ + kRowsForRead) * output_width_);
}

std::vector<Stretch> LinearBlocks::first_of(Range indices) const {
  std::vector<Stretch> stretches;
  int64_t bytes = 0;
  for (int64_t index = indices.begin; index < indices.end && bytes < kMostReadAhead; ++index) {
    const Block block = locate(index);
    for (size_t part = block.part; part < block.part + parts_in_block(); ++part) {
      stretches.push_back(run_.weight(part).stretch(block.panels()));
      bytes += stretches.back().bytes;
    }
  }
  return stretches;
}

void LinearBlocks::multiply(int64_t index, Range step_range, float* sums, float* scratch) const {
  const Block block = locate(index);
  const Range depth = {step_range.begin * kActivationGroup,
                       std::min(step_range.end * kActivationGroup, run_.k())};
  if (depth.empty()) return void(std::fill_n(sums, sum_floats, 0.0f));
  multiply_rows(block, block.rows, depth, sums, scratch);
}

void LinearBlocks::compute(int64_t index, float* sums, float* scratch) const {
  if (steps == 0) return BlockGrid::compute(index, sums, scratch);
  const Block block = locate(index);
  for (const Range rows : Chunks{block.rows, rows_at_once_}) {
    multiply_rows(block, rows, {0, run_.k()}, sums, scratch);
    finish_rows(block, rows, sums);
  }
}

void LinearBlocks::multiply_rows(const Block& block, Range rows, Range depth, float* sums,
                                 float* scratch) const {
  const size_t last = block.part + parts_in_block() - 1;
  for (size_t part = block.part; part <= last; ++part) {
    const Panels& weight = run_.weight(part);
    activations_[part]->multiply({weight, block.rows, rows, block.panels(), weight.with_padding(depth), sums,
                                  strip_width_, scratch, part == last ? output_of(block) : BlockOutput{}});
    // Of several slices of K, only the first gets the term.
    if (args_.term && depth.begin == 0) args_.term->add(part, rows, block.columns, sums, strip_width_);
    sums += block_rows_ * strip_width_;
    scratch += up_scratch_;
  }
}

LinearBlocks::Target LinearBlocks::target_of(const Block& block) const {
  const DType type = args_.x.dtype;
  if (args_.part_outputs.empty()) return {advance(args_.y, type, block.first_column), output_width_};
  return {advance(args_.part_outputs[block.part], type, block.columns.begin), run_.weight(block.part).n};
}

BlockOutput LinearBlocks::output_of(const Block& block) const {
  if (!args_.y_rows.empty()) return {};
  const DType type = args_.x.dtype;
  const int64_t bytes = size_of(type);
  const Target target = target_of(block);
  return {target.y, args_.residual ? advance(args_.residual.data, type, block.first_column) : nullptr,
          target.stride * bytes, block.columns.size() * bytes};
}

void LinearBlocks::finish(int64_t index, const float* sums) const {
  const Block block = locate(index);
  finish_rows(block, block.rows, sums);
}

void LinearBlocks::finish_rows(const Block& block, Range rows, const float* sums) const {
  if (args_.y_rows.empty()) return store(block, rows, sums);
  for (int64_t row = 0; row < rows.size(); ++row) {
    const int64_t target = args_.y_rows[rows.begin + row];
    store(block, {target, target + 1}, sums + row * strip_width_);
  }
}

void LinearBlocks::store(const Block& block, Range y_rows, const float* sums) const {
  const DType type = args_.x.dtype;
  const int64_t corner = y_rows.begin * output_width_ + block.first_column;
  const Target target = target_of(block);
  const auto offset = [type](const Tensor& tensor, int64_t elements) {
    return tensor ? advance(tensor.data, type, elements) : nullptr;
  };
  run_.tiles.epilogue(
      {.rows = y_rows.size(),
       .columns = block.columns.size(),
       .z = sums,
       .up = args_.gated ? sums + block_rows_ * strip_width_ : nullptr,
       .ldz = strip_width_,
       .alpha = args_.alpha,
       .bias = offset(args_.bias, block.first_column),
       .up_bias = args_.gated ? offset(args_.bias, output_width_ + block.first_column) : nullptr,
       .bias_type = type,
       .activation = args_.activation,
       .is_rough = args_.allows_rough_activation,
       .clamped = args_.clamped ? &*args_.clamped : nullptr,
       .residual = offset(args_.residual, corner),
       .y = advance(target.y, type, y_rows.begin * target.stride),
       .y_type = type,
       .ldy = target.stride});
}

}  // namespace catlass::cpu
