#include "cpu/block/state_block.h"

#include <utility>

#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kTokensInStep = 64;
constexpr int64_t kTokensAhead = 4;  // of the prefetches

// What is smaller would leave subnormal numbers, which are slow.
float decay_of(float logarithm) { return logarithm < -46 ? 0 : std::exp(logarithm); }

}  // namespace

StateBlock::StateBlock(const LinearAttentionArgs& args, const Tiles& tiles)
    : args_(args), tiles_(tiles), width_(round_up(args.value_size, kLanes)) {
  const int64_t depth = round_up(args.key_size, kLanes);
  memory_ =
      carve(Part{q_, kTokensInStep * depth}, Part{k_, kTokensInStep * depth},
            Part{v_, kTokensInStep * width_}, Part{y_, kTokensInStep * width_}, Part{decays_, kTokensInStep},
            Part{rates_, kTokensInStep}, Part{state_, depth * width_}, Part{scratch_, depth * kStrip});
}

void StateBlock::run(int64_t sequence, int64_t head) {
  const int64_t size = args_.key_size * args_.value_size, offset = (sequence * args_.heads + head) * size;
  const float* from = args_.past ? args_.past + offset : nullptr;
  const std::span<const Range> runs = args_.tokens.of(sequence);
  // Usually the tile reads and writes the state where it lies.
  const bool is_direct = from && !runs.empty() && !args_.state_is_transposed && width_ == args_.value_size;
  float* to = is_direct ? args_.present + offset : state_;
  const bool has_next = is_direct && offset + size < args_.tokens.sequences() * args_.heads * size;
  const float* later = has_next ? from + size : to;
  if (!is_direct) load_state(std::exchange(from, state_));
  for (const Range& run : runs) {
    for (int64_t first = run.begin; first < run.end; first += kTokensInStep, from = to) {
      const Range rows = run.intersect({first, first + kTokensInStep});
      load_tokens(rows, head);
      tiles_.recur({rows.size(), args_.key_size, width_, q_, k_, v_, decays_, rates_, args_.corrects, from,
                    to, scratch_, y_, later});
      store_tokens(rows, head);
    }
  }
  if (!is_direct) store_state(args_.present + offset);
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

void StateBlock::load_tokens(Range rows, int64_t head) {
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
  for (int64_t t = 0; t < rows.size(); ++t) {
    const int64_t row = rows.begin + t;
    if (const int64_t later = row + kTokensAhead; later < args_.tokens.rows) {
      prefetch(args_.query(later, head), size * sizeof(float));
      prefetch(args_.key(later, head), size * sizeof(float));
      prefetch(args_.value(later, head), args_.value_size * sizeof(float));
      prefetch(args_.y + (later * args_.heads + head) * args_.value_size, args_.value_size * sizeof(float));
    }
    load(args_.query(row, head), args_.scale, q_ + t * size);
    load(args_.key(row, head), 1, k_ + t * size);
    std::fill(std::copy_n(args_.value(row, head), args_.value_size, v_ + t * width_), v_ + (t + 1) * width_,
              0.0f);
    const auto [log_decay, rate] = args_.gates<float>(row, head);
    decays_[t] = decay_of(log_decay);
    rates_[t] = rate;
  }
}

void StateBlock::store_tokens(Range rows, int64_t head) const {
  for (int64_t t = 0, size = args_.value_size; t < rows.size(); ++t) {
    const int64_t row = rows.begin + t;
    float* y = y_ + t * width_;
    if (args_.skip) tiles_.add_scaled_row(args_.value(row, head), DType::kFloat32, args_.skip[head], size, y);
    std::copy_n(y, size, args_.y + (row * args_.heads + head) * size);
  }
}

}  // namespace catlass::cpu
