// Rotated weights, whose products need no float until a whole row is summed.
//
// Each 64 channels of a row are mixed by a Hadamard matrix, and so are those of the activations. That leaves
// the product as it is, and spreads outliers. In the rotated basis, a weight is
//   (step * code - centre) * sub-scale * the row's scale,
// where the sub-scale is a small integer for each 32 codes. The first two factors together fit int8.
//
// A tensor holds each 64 codes as 2 * bits words, and then a byte with their two sub-scales' codes. The words
// of 32 codes are two planes: first the codes' low bits, and then their high ones. Within a plane of `width`
// bits, byte c of word v has the fields f of the codes number 4 * (v * 8 / width + f) + c. So a shift and a
// mask bring four consecutive codes into the four bytes of a word.
#pragma once

#include "formats/format.h"

namespace catlass {

constexpr int kRotation = 64;
constexpr int kSubBlock = 32;
// Past this, a sum could overflow int32.
constexpr int64_t kMaxRotatedDepth = 1 << 17;

// `width` bits of a code, from its bit `place` on, are in each byte of a word from the bit `from` on.
struct CodeField {
  int word, from, width, place;

  constexpr uint32_t mask(int bit) const { return (((1u << width) - 1) << bit) * 0x01010101u; }
  // Of the code in one byte of the word. Words lie `stride` bytes apart.
  constexpr int read(const uint8_t* words, int stride, int byte) const {
    return width ? (words[word * stride + byte] >> from & ((1 << width) - 1)) << place : 0;
  }
};

struct RotatedCodes {
  int bits;

  constexpr int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
  constexpr int high_bits() const { return bits - low_bits(); }
  // With so few levels, it pays to have them symmetric, which makes them odd numbers.
  constexpr int step() const { return bits <= 3 ? 2 : 1; }
  constexpr int centre() const { return bits <= 3 ? (1 << bits) - 1 : 1 << (bits - 1); }
  constexpr int stored_bytes() const { return 8 * bits + 1; }

  // From a code of 4 bits. T is an int, or a vector of int16. A sign lets a block choose which of its ends
  // gets the extra level. Up to 4 bits, the sub-scales are -1, 2, -3, ..., 16.
  template <class T>
  [[gnu::always_inline]] constexpr T sub_scale(T code) const {
    if (bits == 8) return (code & 0) + 1;
    if (bits == 6) return (code & 7) - 3;
    if (bits == 5) return code - 7;
    const T flips = (code & 1) - 1;
    return ((code + 1) ^ flips) - flips;
  }

  // Of the four codes from number 4 * step on. The fields past the second have no width.
  [[gnu::always_inline]] constexpr CodeField field(int step, int index) const {
    const int first = index ? low_bits() : 0, width = index == 0 ? low_bits() : index == 1 ? high_bits() : 0;
    return {first + step * width / 8, step * width % 8, width, first};
  }

  // Of code number i of 32.
  constexpr int level(const uint8_t* words, int i) const {
    return (field(i / 4, 0).read(words, 4, i % 4) | field(i / 4, 1).read(words, 4, i % 4)) * step() -
           centre();
  }
};

template <int Bits>
struct Rotated {
  static constexpr char kName[] = {'r', 'o', 't', 'a', 't', 'e', 'd', '0' + Bits, 0};
  static constexpr WeightFormat kFormat = {.name = kName,
                                           .code_type = DType::kUint8,
                                           .bits = Bits,
                                           .has_e8m0_scales = false,
                                           .level = nullptr,
                                           .layout = nullptr,
                                           .is_rotated = true};
};

// Multiplies each 64 elements by the Hadamard matrix over 8, which is its own inverse. The tiles take the
// same steps in the same order.
template <class T>
void rotate_plainly(T* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] *= T(0.125);
  for (int distance = 1; distance < kRotation; distance *= 2) {
    for (int64_t first = 0; first < count; first += 2 * distance) {
      for (int64_t i = first; i < first + distance; ++i) {
        const T low = x[i], high = x[i + distance];
        x[i] = low + high;
        x[i + distance] = low - high;
      }
    }
  }
}

}  // namespace catlass
