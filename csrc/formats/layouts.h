// The layouts in which 32-bit lane j of a vector belongs to column j. docs/architecture.md has a drawing.
#pragma once

#include "formats/format.h"

namespace catlass {

// A lane holds four k, in order.
struct Bytes {
  static void write(const uint32_t* words, uint8_t* vector) { __builtin_memcpy(vector, words, 64); }
  static void read(const uint8_t* vectors, int column, uint8_t* codes) {
    for (int k = 0; k < 16; ++k) codes[k] = vectors[k / 4 * 64 + 4 * column + k % 4];
  }
  static constexpr PanelLayout kLayout = {8, write, read};
  // Which of a lane's fields holds k number i.
  static constexpr int field(int i) { return i; }
};

// A lane holds eight k: the first four in its low nibbles, and the next four in its high ones.
struct Nibbles {
  static void write(const uint32_t* words, uint8_t* vector) {
    for (int column = 0; column < 16; ++column) {
      // Swaps the middle bytes, and then each half's middle nibbles.
      uint32_t word = words[column];
      const uint32_t bytes = (word ^ (word >> 8)) & 0x0000ff00;
      word ^= bytes | (bytes << 8);
      const uint32_t nibbles = (word ^ (word >> 4)) & 0x00f000f0;
      word ^= nibbles | (nibbles << 4);
      __builtin_memcpy(vector + 4 * column, &word, 4);
    }
  }
  static void read(const uint8_t* vectors, int column, uint8_t* codes) {
    for (int k = 0; k < 16; ++k) codes[k] = (vectors[k / 8 * 64 + 4 * column + k % 4] >> (k & 4)) & 15;
  }
  static constexpr PanelLayout kLayout = {4, write, read};
  static constexpr int field(int i) { return i % 4 * 2 + i / 4; }
};

}  // namespace catlass
