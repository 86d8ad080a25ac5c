// Where the codes of a rotated block lie in a panel.
//
// A column's block has `bits` words. A step is four consecutive codes, one in each byte of a word.
#pragma once

#include "formats/rotated.h"

namespace catlass::cpu {

constexpr int kBlockSteps = kSubBlock / 4, kFieldsInCode = 3;

// With 5 or 6 bits, each word starts with a whole code, and the other codes share the rest of the words. That
// takes a third fewer instructions to read than a tensor's planes, which serve the other widths.
[[gnu::always_inline]] constexpr CodeField packed_field(int bits, int step, int index) {
  if (bits != 5 && bits != 6) return RotatedCodes{bits}.field(step, index);
  if (step < bits) return {step, 0, index ? 0 : bits, 0};
  if (bits == 6) return {(step - 6) * 3 + index, 6, 2, 2 * index};
  if (index == 0) return {(step - 5) * 2, 5, 3, 0};
  if (step < 7) return {(step - 5) * 2 + 1, 5, index == 1 ? 2 : 0, 3};
  return {index * 2 - 1, 7, 1, index + 2};
}

}  // namespace catlass::cpu
