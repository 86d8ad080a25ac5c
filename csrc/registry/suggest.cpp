#include "registry/suggest.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace catlass {
namespace {

size_t edit_distance(const std::string& a, const std::string& b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = std::exchange(row[0], i + 1);
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = diagonal + (lower(a[i]) != lower(b[j]));
      diagonal = std::exchange(row[j + 1], std::min({replaced, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(const std::string& typed, const std::vector<std::string>& valid,
                    std::vector<std::string> also) {
  also.insert(also.end(), valid.begin(), valid.end());
  std::string guess;
  size_t best = 3;
  for (const std::string& word : also) {
    const size_t distance = edit_distance(typed, word);
    if (distance >= best) continue;
    best = distance;
    guess = concat("did you mean '", word, "'? ");
  }
  return concat(guess, guess.empty() ? "choose" : "Choose", " from ", join(valid));
}

}  // namespace catlass
