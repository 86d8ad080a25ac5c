#include "guessing/history.h"

#include <algorithm>
#include <utility>

namespace catlass::guessing {
namespace {

// How many of the latest copies count: of the last token, and beyond those, of the last three.
constexpr int kShortCopies = 24;
constexpr int kLongCopies = 8;
// A longer copy is no surer.
constexpr int kLongestCopy = 32;

}  // namespace

uint64_t History::last_triple() const { return context_key(tokens().last(std::min(size(), 3))); }

void History::push(int32_t token) {
  const int place = size();
  tokens_.push_back(token);
  Occurrences& earlier = occurrences_[token];
  int& triple_end = triple_ends_.try_emplace(last_triple(), -1).first->second;
  links_.push_back({std::exchange(earlier.last, place), std::exchange(triple_end, place)});
  ++earlier.count;
}

void History::pop() {
  const Links links = links_.back();
  if (links.same_triple < 0) {
    triple_ends_.erase(last_triple());
  } else {
    triple_ends_[last_triple()] = links.same_triple;
  }
  Occurrences& earlier = occurrences_[tokens_.back()];
  earlier = {earlier.count - 1, links.same_token};
  links_.pop_back();
  tokens_.pop_back();
}

History::Occurrences History::occurrences(int32_t token) const {
  const auto found = occurrences_.find(token);
  return found == occurrences_.end() ? Occurrences() : found->second;
}

// How many tokens up to this place equal the text's last ones.
int History::common_length(int place) const {
  int length = 0;
  while (length <= std::min(place, kLongestCopy - 1) &&
         tokens_[place - length] == tokens_[size() - 1 - length])
    ++length;
  return length;
}

std::vector<Copied> History::copies() const {
  std::vector<Copied> found;
  if (tokens_.empty()) return found;
  const auto count_copy = [&](int place) {
    const int32_t next = tokens_[place + 1];
    auto copied = std::ranges::find(found, next, &Copied::token);
    if (copied == found.end()) copied = found.insert(copied, {next});
    const int length = common_length(place);
    copied->length = std::max(copied->length, length);
    copied->count += 1;
    copied->weight += static_cast<float>(length * length);
  };
  int uncounted = links_.back().same_token;
  for (int left = kShortCopies; left > 0 && uncounted >= 0; --left) {
    count_copy(uncounted);
    uncounted = links_[uncounted].same_token;
  }
  int place = links_.back().same_triple;
  while (place > uncounted) place = links_[place].same_triple;
  for (int left = kLongCopies; left > 0 && place >= 0; --left) {
    count_copy(place);
    place = links_[place].same_triple;
  }
  std::ranges::stable_sort(found, std::greater(), &Copied::weight);
  return found;
}

}  // namespace catlass::guessing
