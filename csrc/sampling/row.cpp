#include "sampling/row.h"

#include <array>
#include <bit>
#include <optional>

namespace catlass::sampling {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Scratch memory for values that are narrowed down to a quantile.
struct Selection {
  explicit Selection(int64_t capacity)
      : buffers{Buffer<float>(capacity + kBlock), Buffer<float>(capacity + kBlock)} {}

  float* values() const { return buffers[0].data(); }

  std::array<Buffer<float>, 2> buffers;
  int64_t count = 0;
};

struct Quantile {
  float value;
  int64_t ties;    // how many values equal it
  double missing;  // what the larger values alone lack of the target
};

float median_of_samples(const float* values, int64_t count) {
  std::array<float, 9> samples;
  for (int64_t i = 0; i < std::ssize(samples); ++i) samples[i] = values[count * i / std::ssize(samples)];
  const auto middle = samples.begin() + samples.size() / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

// Quickselect: going down from the largest value, finds the one with which measure(values, count) reaches the
// target, or else the least. Needs a value, and a target above 0. Overwrites the values.
template <class Measure>
Quantile find_quantile(const Passes& passes, const Selection& selection, double target, Measure measure) {
  float* values = selection.values();
  float* spare = selection.buffers[1].data();
  int64_t count = selection.count;
  while (true) {
    const float pivot = median_of_samples(values, count);
    const int64_t above = passes.keep(values, count, Side::kAbove, pivot, spare);
    const double missing = target - measure(spare, above);
    if (missing <= 0) {
      std::swap(values, spare);
      count = above;
      continue;
    }
    const int64_t below = passes.keep(values, count, Side::kBelow, pivot, values);
    const int64_t ties = count - above - below;
    target = missing - ties * measure(&pivot, 1);
    if (target <= 0 || below == 0) return {pivot, ties, missing};
    count = below;
  }
}

Quantile find_nth_largest(const Passes& passes, const Selection& selection, int64_t number) {
  return find_quantile(passes, selection, number,
                       [](const float*, int64_t count) -> double { return count; });
}

float logit_of_weight(double weight, Scaling scaling) {
  return static_cast<float>(std::max<double>(scaling.largest + std::log(weight) / scaling.scale, kLowest));
}

// The best tokens so far, in order. Tokens must be offered by rising id.
class Ranking {
 public:
  explicit Ranking(int64_t capacity) : capacity_(capacity) {}

  // A token must beat this score to enter.
  float bar() const {
    return std::ssize(best_) < capacity_ ? -kInfinity : static_cast<float>(best_.back().score);
  }

  void offer(int64_t token, float score) {
    if (score <= bar()) return;
    if (std::ssize(best_) == capacity_) best_.pop_back();
    const auto place = std::ranges::upper_bound(best_, score, std::greater(), &Scored::score);
    best_.insert(place, {static_cast<int32_t>(token), score});
  }

  std::vector<Scored> take() { return std::move(best_); }

 private:
  int64_t capacity_;
  std::vector<Scored> best_;
};

}  // namespace

Row::Row(std::span<const float> logits, const Passes& passes)
    : logits_(logits),
      passes_(passes),
      maxima_(blocks()),
      largest_(passes.block_maxima(logits.data(), size(), maxima_.data())) {}

std::vector<Scored> Row::likeliest(int64_t count) const {
  if (count < 1 || !std::isfinite(largest_)) return {};
  if (count == 1) return {{first_largest(), largest_}};
  const float floor = floor_for(count);
  Ranking ranking(count);
  for (int64_t index = 0; index < blocks(); ++index) {
    const float largest = maxima_.data()[index];
    if (largest < floor || largest <= ranking.bar()) continue;
    for (const float& logit : block(index)) {
      if (logit >= floor) ranking.offer(&logit - logits_.data(), logit);
    }
  }
  return ranking.take();
}

std::vector<Scored> Row::draw(int64_t count, double temperature, const Filters& filters,
                              const Noise& noise) const {
  if (count < 1 || !std::isfinite(largest_)) return {};
  // Within these limits, neither 0 nor -inf times the scale is NaN.
  const Scaling scaling = {largest_, static_cast<float>(std::clamp(1 / temperature, 1e-30, 1e30))};
  const auto scaled = [&](float logit) { return (logit - scaling.largest) * scaling.scale; };
  const Cut kept = cut(filters, scaling);
  const float above_floor = std::nextafter(kept.floor, kInfinity);
  // No filter drops the likeliest token, so the winner scores at least as much.
  const float least_score = count == 1 ? noise.gumbel(first_largest()) : kLowest;
  Ranking ranking(count);
  float bar = least_score;
  for (int64_t index = 0; index < blocks(); ++index) {
    const int64_t first = index * kBlock;
    const float floor = first > kept.last_tied ? above_floor : kept.floor;
    const float largest = maxima_.data()[index];
    if (largest < floor || scaled(largest) + Noise::kLargest < bar) continue;
    const std::span<const float> logits = block(index);
    uint64_t bits = passes_.contenders(logits.data(), logits.size(), first, floor, scaling, noise, bar);
    for (; bits; bits &= bits - 1) {
      const int64_t token = first + std::countr_zero(bits);
      if (logits_[token] == kept.floor && token > kept.last_tied) continue;
      ranking.offer(token, scaled(logits_[token]) + noise.gumbel(token));
      bar = std::max(least_score, ranking.bar());
    }
  }
  std::vector<Scored> best = ranking.take();
  for (Scored& scored : best) scored.score += static_cast<double>(scaling.largest) * scaling.scale;
  return best;
}

std::vector<Scored> Row::log_probabilities(int32_t token, int64_t count) const {
  if (token < 0 || token >= size()) fail("there is no token ", token, " among ", size(), " logits");
  if (!std::isfinite(largest_)) return {};
  std::vector<Scored> tokens = likeliest(count);
  tokens.push_back({token, logits_[token]});
  const double log_total = std::log(passes_.total_weight(logits_.data(), size(), {largest_, 1}));
  for (Scored& scored : tokens) scored.score = scored.score - largest_ - log_total;
  return tokens;
}

std::span<const float> Row::block(int64_t index) const {
  const Range tokens = piece(size(), kBlock, index);
  return logits_.subspan(tokens.begin, tokens.size());
}

int32_t Row::first_largest() const {
  const int64_t index = std::find(maxima_.data(), maxima_.data() + blocks(), largest_) - maxima_.data();
  return &*std::ranges::find(block(index), largest_) - logits_.data();
}

// Copies the logits that are at least the pivot, or above it, and returns their number.
int64_t Row::gather(Side side, float pivot, float* out) const {
  const float* maxima = maxima_.data();
  const float* end = maxima + blocks();
  const auto may_have_some = [&](float largest) { return largest >= pivot; };
  int64_t count = 0;
  for (const float* from = std::find_if(maxima, end, may_have_some); from != end;) {
    const float* to = std::find_if_not(from, end, may_have_some);
    const Range tokens = {(from - maxima) * kBlock, std::min((to - maxima) * kBlock, size())};
    count += passes_.keep(&logits_[tokens.begin], tokens.size(), side, pivot, out + count);
    from = std::find_if(to, end, may_have_some);
  }
  return count;
}

// A finite logit that the `count` likeliest tokens all reach, but for those at -inf. Few others do.
float Row::floor_for(int64_t count) const {
  Selection maxima(blocks());
  maxima.count = passes_.keep(maxima_.data(), blocks(), Side::kAtLeast, kLowest, maxima.values());
  return count > maxima.count ? kLowest : find_nth_largest(passes_, maxima, count).value;
}

// The id of the token that is the `number`th to have this logit.
int64_t Row::nth_equal(float logit, int64_t number) const {
  for (int64_t index = 0;; ++index) {
    if (maxima_.data()[index] < logit) continue;
    const int64_t equal = std::ranges::count(block(index), logit);
    if (equal < number) {
      number -= equal;
      continue;
    }
    for (const float& other : block(index)) {
      if (other == logit && --number == 0) return &other - logits_.data();
    }
  }
}

Row::Cut Row::cut(const Filters& filters, Scaling scaling) const {
  Cut kept;
  const auto raise_floor = [&](float floor) {
    if (floor > kept.floor) kept = {.floor = floor};
  };
  const auto weigh = [&](const float* logits, int64_t count) {
    return passes_.total_weight(logits, count, scaling);
  };
  Selection logits(size());
  std::optional<Quantile> kth;
  if (filters.top_k < size()) {
    logits.count = gather(Side::kAtLeast, floor_for(filters.top_k), logits.values());
    kth = find_nth_largest(passes_, logits, filters.top_k);
    kept.floor = kth->value;
    if (kth->missing < kth->ties) kept.last_tied = nth_equal(kth->value, kth->missing);
  }
  if (filters.top_p < 1) {
    double total;
    if (kth) {
      logits.count = gather(Side::kAbove, kth->value, logits.values());
      const int64_t tied = std::min<int64_t>(kth->ties, kth->missing);
      std::fill_n(logits.values() + logits.count, tied, kth->value);
      logits.count += tied;
      total = weigh(logits.values(), logits.count);
    } else {
      total = weigh(logits_.data(), size());
      // All tokens below this weight together have less than half of what top_p leaves out.
      const double negligible = (1 - filters.top_p) * total / (2 * size());
      logits.count = gather(Side::kAtLeast, logit_of_weight(negligible, scaling), logits.values());
    }
    raise_floor(find_quantile(passes_, logits, filters.top_p * total, weigh).value);
  }
  if (filters.min_p > 0) raise_floor(logit_of_weight(filters.min_p, scaling));
  return kept;
}

}  // namespace catlass::sampling
