#include "core/glob.h"

namespace catlass {
namespace {

// Removes one character. Its bytes in UTF-8 sort as its number does.
std::string_view take(std::string_view& text) {
  size_t size = 1;
  while (size < text.size() && (text[size] & 0xc0) == 0x80) ++size;
  const std::string_view first = text.substr(0, size);
  text.remove_prefix(first.size());
  return first;
}

std::string_view take_escaped(std::string_view& pattern) {
  if (pattern.starts_with('\\')) pattern.remove_prefix(1);
  return take(pattern);
}

// Removes one element of the pattern, which is no star.
bool take_matches(std::string_view& pattern, std::string_view character) {
  if (pattern[0] == '?') return take(pattern), true;
  if (pattern[0] == '[') {
    const bool is_negated = pattern.starts_with("[!") || pattern.starts_with("[^");
    std::string_view set = pattern.substr(1 + is_negated);
    bool is_member = false;
    // The first member may be a bracket.
    do {
      const std::string_view low = take_escaped(set);
      const bool is_range = set.size() > 1 && set[0] == '-' && set[1] != ']';
      const std::string_view high = is_range ? (take(set), take_escaped(set)) : low;
      is_member |= low <= character && character <= high;
    } while (!set.empty() && set[0] != ']');
    // A bracket that is never closed stands for itself.
    if (!set.empty()) return pattern = set.substr(1), is_member != is_negated;
  }
  return take_escaped(pattern) == character;
}

}  // namespace

bool glob_matches(std::string_view pattern, std::string_view text) {
  // After a mismatch, the last star takes one more character.
  std::string_view after_star, resumed;
  bool has_star = false;
  while (true) {
    if (pattern.starts_with('*')) {
      after_star = pattern = pattern.substr(1), resumed = text, has_star = true;
    } else if (text.empty()) {
      return pattern.empty();
    } else if (pattern.empty() || !take_matches(pattern, take(text))) {
      if (!has_star) return false;
      take(resumed);
      pattern = after_star, text = resumed;
    }
  }
}

}  // namespace catlass
