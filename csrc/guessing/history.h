// One sequence's tokens, indexed to find what followed earlier copies of their end.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace catlass::guessing {

// A token that followed earlier copies of the text's end.
struct Copied {
  int32_t token;
  int length = 0;    // of the longest such copy
  int count = 0;     // of the copies
  float weight = 0;  // the sum of their squared lengths
};

class History {
 public:
  struct Occurrences {
    int count = 0;
    int last = -1;
  };

  // Guesses are pushed while they are looked at, and popped again.
  void push(int32_t token);
  void pop();

  std::span<const int32_t> tokens() const { return tokens_; }
  int size() const { return static_cast<int>(tokens_.size()); }
  Occurrences occurrences(int32_t token) const;
  // The heaviest comes first. Only the latest few dozen copies count, so the time does not grow with the
  // text.
  std::vector<Copied> copies() const;

 private:
  // For a place, the nearest earlier ones that end in the same token, and in the same three tokens; or -1.
  struct Links {
    int same_token;
    int same_triple;
  };

  uint64_t last_triple() const;
  int common_length(int place) const;

  std::vector<int32_t> tokens_;
  std::vector<Links> links_;
  std::unordered_map<int32_t, Occurrences> occurrences_;
  std::unordered_map<uint64_t, int> triple_ends_;
};

// Up to three tokens as one number, with the last token in the lowest bits. Ids of 21 bits never collide.
inline uint64_t context_key(std::span<const int32_t> tokens) {
  uint64_t key = 0;
  for (const int32_t token : tokens) key = (key << 21) + static_cast<uint64_t>(token) + 1;
  return key;
}

}  // namespace catlass::guessing
