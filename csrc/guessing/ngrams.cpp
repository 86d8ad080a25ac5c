#include "guessing/ngrams.h"

#include "guessing/history.h"

namespace catlass::guessing {

NGrams::NGrams(const Tables& tables, int64_t vocabulary)
    : keys_(tables.copy<int64_t>("ngrams.keys", DType::kInt64, {-1})),
      counts_(tables.copy<uint8_t>("ngrams.counts", DType::kUint8, {std::ssize(keys_)})),
      starts_(tables.copy<int32_t>("ngrams.starts", DType::kInt32, {std::ssize(keys_) + 1})),
      tokens_(tables.tokens("ngrams.tokens", vocabulary)),
      roots_(tables.copy<uint8_t>("ngrams.roots", DType::kUint8, {std::ssize(tokens_)})) {
  if (!std::ranges::is_sorted(keys_)) fail("'ngrams.keys' must be in rising order");
  if (!std::ranges::is_sorted(starts_) || starts_.front() != 0 || starts_.back() != std::ssize(tokens_))
    fail("'ngrams.starts' must rise from 0 to ", tokens_.size());
}

Context NGrams::find(std::span<const int32_t> context) const {
  const auto key = static_cast<int64_t>(context_key(context));
  const auto found = std::ranges::lower_bound(keys_, key);
  if (found == keys_.end() || *found != key) return {};
  const size_t index = found - keys_.begin();
  const int32_t start = starts_[index];
  return {counts_[index], std::span(tokens_).subspan(start, starts_[index + 1] - start),
          roots_.data() + start};
}

}  // namespace catlass::guessing
