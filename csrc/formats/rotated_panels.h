// The rotated formats: how their codes are packed into a panel, and how a tile decodes them.
//
// Word j of each vector of a panel belongs to column j. The vectors are
//   the scales       one vector of fp32
//   the sub-scales   one vector for each 8 blocks, with a nibble for each block; none at 8 bits
//   the codes        `bits` vectors for each block of 32 k.
#pragma once

#include "formats/rotated.h"

namespace catlass {

// The bytes of a panel that come before its codes.
constexpr int rotated_header_bytes(int bits, int64_t blocks) {
  return static_cast<int>(bits == 8 ? 1 : 1 + (blocks + 7) / 8) * kVectorBytes;
}

template <int Bits>
struct Rotated {
  static constexpr RotatedCodes kCodes = {Bits};
  // With 5 or 6 bits, each byte starts with a whole code, and the other codes share the remaining bits. That
  // takes a third fewer instructions to read than a tensor's planes, which the other widths keep.
  static constexpr bool kKeepsPlanes = Bits != 5 && Bits != 6;

  // Field number `index` of a step, in a panel.
  CATLASS_INLINE static constexpr CodeField field(int step, int index) {
    if (kKeepsPlanes) return kCodes.field(step, index);
    if (step < Bits) return {step, 0, index == 0 ? Bits : 0, 0};
    if (Bits == 6) return {(step - 6) * 3 + index, 6, 2, 2 * index};
    if (index == 0) return {(step - 5) * 2, 5, 3, 0};
    if (step < 7) return {(step - 5) * 2 + 1, 5, index == 1 ? 2 : 0, 3};
    return {index * 2 - 1, 7, 1, index + 2};
  }

  // Words is a uint32_t for one column, or a register of them for several.
  struct Decoding {
    static constexpr int kBits = Bits;
    static constexpr int kBlockBytes = Bits * kVectorBytes;

    // A step's four codes times their spacing, one in each byte. The shift multiplies for free.
    template <class Words>
    CATLASS_INLINE static Words codes(const uint8_t* block, int step) {
      Words codes = {};
#pragma GCC unroll 3
      for (int index = 0; index < CodeField::kMost; ++index) {
        const CodeField packed = field(step, index);
        if (packed.width == 0) continue;
        Words words;
        __builtin_memcpy(&words, block + packed.word * kVectorBytes, sizeof words);
        const int target = packed.code_bit + kCodes.spacing() - 1;
        const int shift = packed.byte_bit - target;
        codes |= (shift >= 0 ? words >> (shift & 31) : words << (-shift & 31)) & packed.mask(target);
      }
      return codes;
    }

    // The code of a block's sub-scale, from the vectors of sub-scales.
    template <class Words>
    CATLASS_INLINE static Words sub_scale_code(const uint8_t* sub_scales, int64_t block) {
      Words words;
      __builtin_memcpy(&words, sub_scales + (block >> 3) * kVectorBytes, sizeof words);
      return words >> int(block & 7) * 4 & 15;
    }
  };

  CATLASS_INLINE static void write_words(const void* words, uint8_t* block) {
    for (int word = 0; word < Bits; ++word)
      __builtin_memcpy(block + word * kVectorBytes, static_cast<const uint8_t*>(words) + 4 * word, 4);
  }

  // Packs one column's block from its steps, which have a code in each byte.
  CATLASS_INLINE static void write_steps(const uint32_t (&steps)[kBlockSteps], uint8_t* block) {
    uint32_t words[Bits] = {};
#pragma GCC unroll 24
    for (int i = 0; i < kBlockSteps * CodeField::kMost; ++i) {
      const int step = i / CodeField::kMost;
      const CodeField packed = field(step, i % CodeField::kMost);
      if (packed.width == 0) continue;
      words[packed.word] |= (steps[step] >> packed.code_bit & packed.mask(0)) << packed.byte_bit;
    }
    write_words(words, block);
  }

  static void write_block(const uint8_t* stored, uint8_t* block) {
    if constexpr (kKeepsPlanes) return write_words(stored, block);
    uint32_t steps[kBlockSteps];
#pragma GCC unroll 8
    for (int step = 0; step < kBlockSteps; ++step) steps[step] = kCodes.read_step(stored, step);
    write_steps(steps, block);
  }

  static void write(const uint8_t* row, int64_t blocks, uint8_t* column) {
    uint8_t* codes = column + rotated_header_bytes(Bits, blocks);
    for (int64_t block = 0; block < blocks; block += 2, row += kCodes.stored_bytes()) {
      write_block(row, codes + block * Decoding::kBlockBytes);
      write_block(row + 4 * Bits, codes + (block + 1) * Decoding::kBlockBytes);
      if (Bits < 8) column[(1 + block / 8) * kVectorBytes + block % 8 / 2] = row[8 * Bits];
    }
  }

  static void read(const uint8_t* column, int64_t blocks, int64_t block, float* levels) {
    const uint8_t* codes = column + rotated_header_bytes(Bits, blocks) + block * Decoding::kBlockBytes;
    const int sub_scale =
        kCodes.sub_scale(Decoding::template sub_scale_code<int>(column + kVectorBytes, block));
    for (int k = 0; k < kSubBlock; ++k) {
      const int code = Decoding::template codes<uint32_t>(codes, k / 4) >> 8 * (k % 4) & 255;
      levels[k] = static_cast<float>((code - kCodes.centre()) * sub_scale);
    }
  }

  static constexpr RotatedLayout kLayout = {write, read};
  static constexpr char kName[] = {'r', 'o', 't', 'a', 't', 'e', 'd', '0' + Bits, 0};
  static constexpr WeightFormat kFormat = {.name = kName,
                                           .code_type = DType::kUint8,
                                           .bits = Bits,
                                           .is_rotated = true,
                                           .rotated_layout = &kLayout};
};

}  // namespace catlass
