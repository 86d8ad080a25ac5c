#include "sampling/selection.h"

#include <array>
#include <span>

namespace catlass::sampling {
namespace {

// The logits that may still hold the quantile. A measure of logits is their number, or their weight.
struct Search {
  float* values;
  float* spare;
  int64_t count;
  double total;   // their measure
  double target;  // above 0
};

struct Pivot {
  float value;
  Side likely_side;  // on which the quantile probably lies
};

// Fills `samples` from evenly spaced places, and sorts them.
void take_samples(const Search& search, std::span<float> samples) {
  const int64_t size = std::ssize(samples);
  for (int64_t i = 0; i < size; ++i) samples[i] = search.values[search.count * i / size];
  std::ranges::sort(samples);
}

// In a long list, aims just beside the quantile, so that a small side of the list holds it.
template <class Measure>
Pivot choose_pivot(const Search& search, Measure measure) {
  constexpr int kLongList = 2048;
  constexpr int kSamples = 32;
  constexpr int kMargin = 3;
  if (search.count < kLongList) {
    std::array<float, 5> samples;
    take_samples(search, samples);
    return {samples[2], Side::kAbove};
  }
  std::array<float, kSamples> samples;
  take_samples(search, samples);
  // Count from the least logit, since samples miss the few largest, which may have most of the weight.
  double left_out = (search.total - search.target) * kSamples / search.count;
  int rank = 0;
  for (; rank < kSamples; ++rank) {
    left_out -= measure(&samples[rank], 1);
    if (left_out < 0) break;
  }
  if (rank < kSamples / 2) return {samples[rank + kMargin], Side::kBelow};
  return {samples[rank - kMargin], Side::kAbove};
}

// Quickselect. Each round copies and measures the likely side of a pivot, and the other only if it must.
template <class Measure>
Quantile find_quantile(const Passes& passes, Search search, Measure measure) {
  while (true) {
    const auto [pivot, likely_side] = choose_pivot(search, measure);
    const bool looks_above = likely_side == Side::kAbove;
    const int64_t likely = passes.keep(search.values, search.count, likely_side, pivot, search.spare);
    const double likely_total = measure(search.spare, likely);
    const double likely_target = looks_above ? search.target : search.target - (search.total - likely_total);
    const bool is_there = looks_above ? likely_target <= likely_total : likely_target > 0;
    if (is_there && likely > 0) {
      search = {search.spare, search.values, likely, likely_total, likely_target};
      continue;
    }
    const Side other_side = looks_above ? Side::kBelow : Side::kAbove;
    const int64_t others = passes.keep(search.values, search.count, other_side, pivot, search.values);
    const int64_t ties = search.count - likely - others;
    const double ties_total = ties * measure(&pivot, 1);
    const double others_total = search.total - likely_total - ties_total;
    const double missing = search.target - (looks_above ? likely_total : others_total);
    const bool is_pivot = looks_above ? missing <= ties_total : missing > 0;
    if (is_pivot || others == 0) return {pivot, ties, missing};
    const double others_target = looks_above ? missing - ties_total : search.target;
    search = {search.values, search.spare, others, others_total, others_target};
  }
}

}  // namespace

Quantile Selection::nth_largest(int64_t number) const {
  const auto measure = [](const float*, int64_t size) { return static_cast<double>(size); };
  const Search search = {values(), spare_.data(), count, measure(values(), count),
                         static_cast<double>(number)};
  return find_quantile(passes_, search, measure);
}

Quantile Selection::nucleus(double share, Scaling scaling) const {
  const auto measure = [&](const float* logits, int64_t size) {
    return passes_.total_weight(logits, size, scaling);
  };
  const double total = measure(values(), count);
  return find_quantile(passes_, {values(), spare_.data(), count, total, share * total}, measure);
}

}  // namespace catlass::sampling
