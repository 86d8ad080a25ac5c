#include "sampling/row.h"

#include <optional>

#include "sampling/selection.h"

namespace catlass::sampling {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A share of the likeliest token's weight that is lost in the rounding of a sum of weights.
constexpr double kNegligible = 1e-7;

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
    float bounds[kBlock];
    if (passes_.score_bounds(logits.data(), logits.size(), first, floor, scaling, noise, bounds) < bar)
      continue;
    for (int64_t token = first; token < first + std::ssize(logits); ++token) {
      if (bounds[token - first] < bar) continue;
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
  Selection maxima(blocks(), passes_);
  maxima.count = passes_.keep(maxima_.data(), blocks(), Side::kAtLeast, kLowest, maxima.values());
  return count > maxima.count ? kLowest : maxima.nth_largest(count).value;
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
  Selection logits(size(), passes_);
  std::optional<Quantile> kth;
  if (filters.top_k < size()) {
    logits.count = gather(Side::kAtLeast, floor_for(filters.top_k), logits.values());
    kth = logits.nth_largest(filters.top_k);
    kept.floor = kth->value;
    if (kth->missing < kth->ties) kept.last_tied = nth_equal(kth->value, kth->missing);
  }
  if (filters.top_p < 1) {
    if (kth) {
      logits.count = gather(Side::kAbove, kth->value, logits.values());
      const int64_t tied = std::min<int64_t>(kth->ties, kth->missing);
      std::fill_n(logits.values() + logits.count, tied, kth->value);
      logits.count += tied;
    } else {
      logits.count = gather(Side::kAtLeast, logit_of_weight(kNegligible / size(), scaling), logits.values());
    }
    raise_floor(logits.nucleus(filters.top_p, scaling).value);
  }
  if (filters.min_p > 0) raise_floor(logit_of_weight(filters.min_p, scaling));
  return kept;
}

}  // namespace catlass::sampling
