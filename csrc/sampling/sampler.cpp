#include "sampling/sampler.h"

namespace catlass::sampling {

Sampler::Sampler(const Settings& settings, std::span<const int64_t> prompt, const Passes& passes)
    : settings_(settings), passes_(passes) {
  for (const auto& [token, bias] : settings.biases) adjustment_of(token).bias = bias;
  for (const int64_t token : prompt) adjustment_of(token).divisor = settings.repetition_penalty;
}

Choice Sampler::choose(std::span<const float> logits, std::span<const uint8_t> allowed, int64_t position,
                       int64_t count) const {
  const int64_t size = std::ssize(logits);
  Buffer<float> copy;
  if (!allowed.empty() || !adjustments_.empty()) {
    copy = Buffer<float>(round_up(size, kBlock));
    if (allowed.empty()) {
      std::ranges::copy(logits, copy.data());
    } else {
      if (std::ssize(allowed) < ceil_div(size, 8))
        fail("the grammar's mask has ", 8 * allowed.size(), " bits, but there are ", size, " logits");
      passes_.mask(logits.data(), size, allowed.data(), copy.data());
    }
    adjust({copy.data(), logits.size()});
    logits = {copy.data(), logits.size()};
  }
  const Row row(logits, passes_);
  if (settings_.temperature == 0) return {row.largest(), row.likeliest(count)};
  const Noise noise(settings_.key, position);
  return {row.largest(), row.draw(count, settings_.temperature, settings_.filters, noise)};
}

void Sampler::add(int64_t token) {
  const bool has_penalty = settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
                           settings_.frequency_penalty != 0;
  if (!has_penalty) return;
  Adjustment& adjustment = adjustment_of(token);
  ++adjustment.occurrences;
  adjustment.divisor = settings_.repetition_penalty;
  adjustment.penalty = settings_.presence_penalty + settings_.frequency_penalty * adjustment.occurrences;
}

Sampler::Adjustment& Sampler::adjustment_of(int64_t token) {
  const auto [found, is_new] = indices_.try_emplace(token, adjustments_.size());
  if (is_new) adjustments_.push_back({.token = token});
  return adjustments_[found->second];
}

void Sampler::adjust(std::span<float> logits) const {
  for (const Adjustment& adjustment : adjustments_) {
    // A draft may have fewer logits than the model has tokens.
    if (static_cast<uint64_t>(adjustment.token) >= logits.size()) continue;
    float& logit = logits[adjustment.token];
    // A branch on the sign would often be mispredicted.
    const float by_sign[] = {logit / adjustment.divisor, logit * adjustment.divisor};
    logit = by_sign[std::signbit(logit)] - adjustment.penalty + adjustment.bias;
  }
}

}  // namespace catlass::sampling
