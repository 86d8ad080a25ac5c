#include "cpu/block/state_block.h"

#include <utility>

#include "cpu/block/prefetch.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kTokensInStep = 64;
constexpr int64_t kTokensAhead = 4;  // of the prefetches
// A chunk costs its square, so it is as small as a tile allows.
constexpr int64_t kChunk = kLanes;

// What is smaller would leave subnormal numbers, which are slow.
float decay_of(float logarithm) { return logarithm < -46 ? 0 : std::exp(logarithm); }

}  // namespace

StateBlock::StateBlock(const LinearAttentionArgs& args, const Tiles& tiles)
    : args_(args), tiles_(tiles), width_(round_up(args.value_size, kLanes)) {
  const int64_t depth = round_up(args.key_size, kLanes);
  const std::pair<float**, int64_t> stretches[] = {
      {&q_, kTokensInStep * depth},  {&k_, kTokensInStep * depth},  {&v_, kTokensInStep * width_},
      {&y_, kTokensInStep * width_}, {&log_decays_, kTokensInStep}, {&decays_, kTokensInStep},
      {&rates_, kTokensInStep},      {&state_, depth * width_},     {&scratch_, depth * kStrip},
      {&scores_, kChunk * kChunk},   {&overlaps_, kChunk * kChunk}};
  int64_t total = 0;
  for (const auto& stretch : stretches) total += stretch.second;
  memory_ = Buffer<float>(total);
  float* next = memory_.data();
  for (const auto& [start, floats] : stretches) *start = std::exchange(next, next + floats);
}

void StateBlock::run(int64_t sequence, int64_t head, bool chunked) {
  const int64_t size = args_.key_size * args_.value_size, offset = (sequence * args_.heads + head) * size;
  const float* from = args_.past ? args_.past + offset : nullptr;
  const std::span<const Range> runs = args_.tokens.of(sequence);
  // Usually the tile reads and writes the state where it lies.
  const bool is_direct =
      from && !runs.empty() && !chunked && !args_.state_is_transposed && width_ == args_.value_size;
  float* to = is_direct ? args_.present + offset : state_;
  const bool has_next = is_direct && offset + size < args_.tokens.sequences() * args_.heads * size;
  const float* later = has_next ? from + size : to;
  if (!is_direct) load_state(std::exchange(from, state_));
  const int64_t step = chunked ? kChunk : kTokensInStep;
  for (const Range& run : runs) {
    for (int64_t first = run.begin; first < run.end; first += step, from = to) {
      const Range rows = run.intersect({first, first + step});
      load_tokens(rows, head);
      if (chunked && rows.size() > 1) {
        update_by_chunk(rows.size());
      } else {
        tiles_.recur({rows.size(), args_.key_size, width_, q_, k_, v_, decays_, rates_, args_.corrects, from,
                      to, scratch_, y_, later});
      }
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
    log_decays_[t] = log_decay;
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

void StateBlock::multiply(const float* a, int64_t lda, int64_t rows, const float* b, int64_t depth,
                          int64_t columns, float* c, bool accumulate) const {
  for (int64_t row = 0; row < rows; row += tiles_.dense_rows) {
    const int height = static_cast<int>(std::min<int64_t>(tiles_.dense_rows, rows - row));
    tiles_.dense_product({a + row * lda, lda, height, b, DType::kFloat32, kLanes, columns,
                          static_cast<int>(columns / kLanes), depth, c + row * columns, columns, accumulate,
                          0});
  }
}

// With d[t][s] for the decay from token s to token t, and d[t] for that from before the chunk:
//   u[t] = rate[t] * (v[t] - d[t] * k[t] @ S - sum over s < t of d[t][s] * dot(k[t], k[s]) * u[s])
//   y[t] = d[t] * q[t] @ S + sum over s <= t of d[t][s] * dot(q[t], k[s]) * u[s]
//   S = d[last] * S + sum over s of d[last][s] * outer(k[s], u[s])
void StateBlock::update_by_chunk(int64_t tokens) {
  const int64_t size = args_.key_size;
  const auto scale = [&](float* x, int64_t count, float factor) {
    tiles_.epilogue({.rows = 1,
                     .columns = count,
                     .z = x,
                     .ldz = 0,
                     .alpha = factor,
                     .y = x,
                     .y_type = DType::kFloat32,
                     .ldy = 0});
  };
  const void* keys[kChunk];
  for (int64_t t = 0; t < kChunk; ++t) keys[t] = k_ + std::min(t, tokens - 1) * size;
  float *k_transposed = scratch_, *u = v_, since[kChunk], whole = 1;
  tiles_.transpose_keys(keys, DType::kFloat32, size, k_transposed);
  multiply(q_, size, tokens, k_transposed, size, kChunk, scores_, false);
  if (args_.corrects) multiply(k_, size, tokens, k_transposed, size, kChunk, overlaps_, false);
  float logarithm = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    whole = decay_of(logarithm += log_decays_[t]);
    for (int64_t s = 0; s < t; ++s) since[s] = since[s] < 1e-18f ? 0 : since[s] * decays_[t];
    since[t] = 1;
    for (int64_t s = 0; s <= t; ++s) scores_[t * kChunk + s] *= since[s];
    for (int64_t s = 0; args_.corrects && s < t; ++s) overlaps_[t * kChunk + s] *= -since[s];
    scale(q_ + t * size, size, whole);
    if (args_.corrects) scale(k_ + t * size, size, -whole);
  }
  multiply(q_, size, tokens, state_, size, width_, y_, false);
  if (args_.corrects) multiply(k_, size, tokens, state_, size, width_, u, true);
  for (int64_t t = 0; t < tokens; ++t) {
    if (args_.corrects) multiply(overlaps_ + t * kChunk, 0, 1, u, t, width_, u + t * width_, true);
    scale(u + t * width_, width_, rates_[t]);
    multiply(scores_ + t * kChunk, 0, 1, u, t + 1, width_, y_ + t * width_, true);
  }
  for (int64_t s = 0; s < tokens; ++s) scale(u + s * width_, width_, since[s]);
  scale(state_, size * width_, whole);
  multiply(k_transposed, kChunk, size, u, tokens, width_, state_, true);
}

}  // namespace catlass::cpu
