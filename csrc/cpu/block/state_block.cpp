#include "cpu/block/state_block.h"

#include "cpu/block/prefetch.h"
#include "ops/guessed_rows.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kTokensAhead = 4;  // of the prefetches

// What is smaller would leave subnormal numbers, which are slow.
float decay_of(float logarithm) { return logarithm < -46 ? 0 : std::exp(logarithm); }

}  // namespace

StateBlock::StateBlock(const LinearAttentionArgs& args, const Tiles& tiles)
    : args_(args), tiles_(tiles), width_(round_up(args.value_size, kLanes)) {
  const int64_t depth = round_up(args.key_size, kLanes);
  const int64_t spares = args.guesses ? args.guesses->spare_states() : 0;
  memory_ =
      carve(Part{q_, kTokensInStep * depth}, Part{k_, kTokensInStep * depth},
            Part{v_, kTokensInStep * width_}, Part{y_, kTokensInStep * width_}, Part{decays_, kTokensInStep},
            Part{rates_, kTokensInStep}, Part{y_rows_, kTokensInStep}, Part{state_, depth * width_},
            Part{scratch_, depth * kStrip}, Part{spare_states_, checked_product(spares, depth * width_)});
}

void StateBlock::run(int64_t sequence, int64_t head) {
  const int64_t size = args_.key_size * args_.value_size;
  const int64_t offset = (sequence * args_.heads + head) * size;
  const float* past = args_.past ? args_.past + offset : nullptr;
  // Usually the tile reads and writes the state where it lies.
  const bool is_direct = past && !args_.state_is_transposed && width_ == args_.value_size;
  const bool has_next = is_direct && offset + size < args_.tokens.sequences() * args_.heads * size;
  head_ = head;
  from_ = is_direct ? past : state_;
  to_ = is_direct ? args_.present + offset : state_;
  next_state_ = has_next ? past + size : to_;
  if (!is_direct) load_state(past);
  if (args_.guesses) {
    for (const Range& run : args_.guesses->of(sequence).accepted) add_tokens(*args_.saved, run);
    add_tokens(args_, args_.guesses->of(sequence).certain);
  } else {
    for (const Range& run : args_.tokens.of(sequence)) add_tokens(args_, run);
  }
  flush(to_);
  if (from_ != to_) std::copy_n(from_, size, to_);  // no token has moved the state
  if (!is_direct) store_state(args_.present + offset);
  if (args_.guesses) run_guesses(sequence);
}

void StateBlock::run_guesses(int64_t sequence) {
  const int64_t size = args_.key_size * width_;
  const float* certain = to_;
  for (const GuessedRows::Stretch& stretch : args_.guesses->of(sequence).stretches) {
    to_ = spare_states_ + stretch.forks * size;
    from_ = stretch.forks > 0 ? to_ - size : certain;
    next_state_ = to_;
    for (const Range& run : stretch.runs) add_tokens(args_, run);
    flush(stretch.is_leaf ? nullptr : to_);
  }
}

void StateBlock::load_state(const float* past) {
  const int64_t keys = args_.key_size, values = args_.value_size;
  if (!past || width_ != values) std::fill_n(state_, keys * width_, 0.0f);
  for (int64_t i = 0; past && i < keys; ++i) {
    if (!args_.state_is_transposed) std::copy_n(past + i * values, values, state_ + i * width_);
    for (int64_t j = 0; args_.state_is_transposed && j < values; ++j)
      state_[i * width_ + j] = past[j * keys + i];
  }
}

void StateBlock::store_state(float* present) const {
  const int64_t keys = args_.key_size, values = args_.value_size;
  for (int64_t i = 0; i < keys; ++i) {
    if (!args_.state_is_transposed) std::copy_n(state_ + i * width_, values, present + i * values);
    for (int64_t j = 0; args_.state_is_transposed && j < values; ++j)
      present[j * keys + i] = state_[i * width_ + j];
  }
}

void StateBlock::add_tokens(const LinearAttentionArgs& source, Range rows) {
  const int64_t key_bytes = args_.key_size * sizeof(float);
  const int64_t value_bytes = args_.value_size * sizeof(float);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (const int64_t later = row + kTokensAhead; source.y && later < source.tokens.rows) {
      prefetch(source.query(later, head_), key_bytes);
      prefetch(source.key(later, head_), key_bytes);
      prefetch(source.value(later, head_), value_bytes);
      prefetch(source.y + (later * args_.heads + head_) * args_.value_size, value_bytes);
    }
    load_token(source, row);
    if (queued_ == kTokensInStep) flush(to_);
  }
}

void StateBlock::load_token(const LinearAttentionArgs& source, int64_t row) {
  const int64_t size = args_.key_size;
  const auto load = [&](const float* from, float factor, float* to) {
    if (args_.normalizes)
      factor /=
          std::sqrt(tiles_.dot(from, from, DType::kFloat32, size) + static_cast<float>(args_.kNormEpsilon));
    tiles_.epilogue({.rows = 1,
                     .columns = size,
                     .z = from,
                     .ldz = 0,
                     .alpha = factor,
                     .y = to,
                     .y_type = DType::kFloat32,
                     .ldy = 0});
  };
  const int64_t t = queued_++;
  load(source.query(row, head_), args_.scale, q_ + t * size);
  load(source.key(row, head_), 1, k_ + t * size);
  std::fill(std::copy_n(source.value(row, head_), args_.value_size, v_ + t * width_), v_ + (t + 1) * width_,
            0.0f);
  const auto [log_decay, rate] = source.gates<float>(row, head_);
  decays_[t] = decay_of(log_decay);
  rates_[t] = rate;
  y_rows_[t] = source.y ? row : kNoRow;
}

void StateBlock::flush(float* present) {
  if (queued_ == 0) return;
  tiles_.recur({queued_, args_.key_size, width_, q_, k_, v_, decays_, rates_, args_.corrects, from_, present,
                scratch_, y_, next_state_});
  const int64_t size = args_.value_size;
  for (int64_t t = 0; t < queued_; ++t) {
    const int64_t row = y_rows_[t];
    if (row == kNoRow) continue;
    float* y = y_ + t * width_;
    if (args_.skip)
      tiles_.add_scaled_row(args_.value(row, head_), DType::kFloat32, args_.skip[head_], size, y);
    std::copy_n(y, size, args_.y + (row * args_.heads + head_) * size);
  }
  from_ = present;
  queued_ = 0;
}

}  // namespace catlass::cpu
