// Rotated weights, whose products need no float until a whole row is summed. This file has their mathematics
// and their form in a tensor; rotated_panels.h has their packed form.
//
// Each 64 channels of a row are mixed by a Hadamard matrix, and so are those of the activations. That leaves
// the product as it is, and spreads outliers. In the rotated basis, a weight is
//   (spacing * code - centre) * sub-scale * the row's scale,
// where the sub-scale is a small integer for each block of 32 codes. The first two factors together fit int8.
//
// A tensor holds each 64 codes as 2 * bits words, and then a byte with their two sub-scales' codes. The words
// of a block are two planes: first the codes' low bits, and then their high ones. Within a plane of `width`
// bits, field f of byte c of word v belongs to code number 4 * (v * 8 / width + f) + c. A shift and a mask
// therefore bring four consecutive codes, which we call a step, into the four bytes of a word.
#pragma once

#include "formats/format.h"

namespace catlass {

constexpr int kRotation = 64;
constexpr int kSubBlock = 32;
constexpr int kBlockSteps = kSubBlock / 4;
// With a longer K, a sum could overflow int32.
constexpr int64_t kMaxRotatedDepth = 1 << 17;

// Where some bits of a step's codes are stored. A code is split into at most three such fields.
struct CodeField {
  static constexpr int kMost = 3;

  int word;      // of the block
  int byte_bit;  // where the field starts in each byte of that word
  int width;     // 0 for a field that is not used
  int code_bit;  // where the field starts in the code

  // The field's bits in all four bytes, if they started at `bit`.
  CATLASS_INLINE constexpr uint32_t mask(int bit) const { return (((1u << width) - 1) << bit) * 0x01010101u; }
};

struct RotatedCodes {
  int bits;

  constexpr int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
  // With 2 or 3 bits, symmetric levels lose less, so the levels are the odd numbers.
  constexpr int spacing() const { return bits <= 3 ? 2 : 1; }
  constexpr int centre() const { return bits <= 3 ? (1 << bits) - 1 : 1 << (bits - 1); }
  // The size of 64 codes in a tensor.
  constexpr int stored_bytes() const { return 8 * bits + 1; }

  // Decodes a sub-scale's 4 bits. T is an int, or a vector of int16. Up to 4 bits, the sub-scales are
  // -1, 2, -3, ..., 16. The sign lets a block choose which end of its range gets the extra level.
  template <class T>
  CATLASS_INLINE constexpr T sub_scale(T code) const {
    if (bits == 8) return (code & 0) + 1;
    if (bits == 6) return (code & 7) - 3;
    if (bits == 5) return code - 7;
    const T negates = (code & 1) - 1;
    return ((code + 1) ^ negates) - negates;
  }

  // Field number `index` of a step, in a tensor: the low plane's, and then the high plane's.
  CATLASS_INLINE constexpr CodeField field(int step, int index) const {
    const int first = index == 0 ? 0 : low_bits();
    const int width = index == 0 ? low_bits() : index == 1 ? bits - low_bits() : 0;
    return {first + step * width / 8, step * width % 8, width, first};
  }

  // The four codes of a step, one in each byte, from a block of a tensor.
  CATLASS_INLINE uint32_t read_step(const uint8_t* block, int step) const {
    uint32_t codes = 0;
    for (int plane = 0; plane < (bits == low_bits() ? 1 : 2); ++plane) {
      const CodeField stored = field(step, plane);
      uint32_t word;
      __builtin_memcpy(&word, block + 4 * stored.word, 4);
      codes |= (word >> stored.byte_bit & stored.mask(0)) << stored.code_bit;
    }
    return codes;
  }

  // Element k of a tensor's row, times its sub-scale.
  int level(const uint8_t* row, int64_t k) const {
    const uint8_t* group = row + k / kRotation * stored_bytes();
    const int half = k % kRotation / kSubBlock;
    const int code = read_step(group + 4 * bits * half, k % kSubBlock / 4) >> 8 * (k % 4) & 255;
    return (spacing() * code - centre()) * sub_scale(group[8 * bits] >> 4 * half & 15);
  }
};

// Multiplies each 64 elements by the Hadamard matrix over 8, which is its own inverse. The tiles take the
// same steps in the same order.
template <class T>
void rotate_plainly(T* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] *= T(0.125);
  for (int distance = 1; distance < kRotation; distance *= 2) {
    for (int64_t first = 0; first < count; first += 2 * distance) {
      for (int64_t i = first; i < first + distance; ++i) {
        const T difference = x[i] - x[i + distance];
        x[i] += x[i + distance];
        x[i + distance] = difference;
      }
    }
  }
}

}  // namespace catlass
