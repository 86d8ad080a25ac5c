// The contracts of the tiles that multiply plain matrices: floats, integers, narrow floats or sparse values.
#pragma once

#include "formats/format.h"
#include "ops/levels.h"

namespace catlass::cpu {

// A strip is the columns that a block of a product takes at a time.
constexpr int kStripPanels = 4;
constexpr int kStrip = kStripPanels * kLanes;

// c[i][16p + j] (+)= sum over k, in order, of a[i * lda + k] * b[p * panel_stride + k * k_stride + j]
//
// b      fp32, fp16 or bf16. Strides count elements.
// Needs  1 <= rows <= Tiles::dense_rows.
struct DenseProduct {
  const float* a;
  int64_t lda;
  int rows;
  const void* b;
  DType b_type;
  int64_t panel_stride;
  int64_t k_stride;
  int panels;
  int64_t depth;
  float* c;
  int64_t ldc;
  bool accumulate;
  int64_t prefetch = 0;                 // how many bytes ahead of b to prefetch
  const float* next_a = nullptr;        // rows * depth floats to prefetch instead
  const int64_t* row_starts = nullptr;  // for an fp32 b, in place of k * k_stride
};

// c[i][j] (+)= sum over k of a[i][k] * codes[k][j]
//
// a      Any int8 values, from ExactTiles::pack. Rows are lda words apart.
// codes  Any uint8 values, as panels without headers in the layout Bytes (formats/layouts.h).
// Needs  1 <= rows <= ExactTiles::rows; depth is a multiple of 4.
// Exact  Nothing saturates; the sum is taken modulo 2^32.
struct ExactProduct {
  const int32_t* a;
  int64_t lda;
  int rows;
  const uint8_t* codes;
  int64_t panel_bytes;
  int panels;
  int64_t depth;
  int32_t* c;
  int64_t ldc;
  bool accumulate;
  const uint8_t* prefetch;  // one panel's worth of bytes to prefetch; pass `codes` for none
};

struct ExactTiles {
  int rows;
  int words;  // how many `pack` writes for four elements: 1 for bytes, or 2 for int16
  // Packs `count` bytes, each XORed with `flip`, as int8, padded with zeros to `padded`. Returns their sum.
  uint32_t (*pack)(const uint8_t* a, uint8_t flip, int64_t count, int64_t padded, int32_t* out);
  void (*product)(const ExactProduct&);
  // The same on a matrix unit, if there is one. It takes any number of rows, needs a depth that is a
  // positive multiple of 64, and prefetches as many panels as it reads.
  void (*tall_product)(const ExactProduct&) = nullptr;
};

// Turns one row of exact sums into floats: out[j] (+)= (sums[j] - row_sum * code_offset) * b_scale[j] *
// a_scale. Without b_scale, `out` is int32 and gets the difference, modulo 2^32.
struct IntegerSums {
  int64_t columns;  // in whole vectors
  const int32_t* sums;
  uint32_t row_sum;      // of A's codes
  uint32_t code_offset;  // what was added to each element of B to make it unsigned
  const float* b_scale;
  float a_scale;
  void* out;
  bool accumulate;
};

// The same for several rows of operands with zero points. First those are taken out, modulo 2^32:
//   centred[i][j] = sums[i][j] - row_sums[i] * (code_offset + b_zero[j]) - (a_zero[i] - a_flip) * b_sums[j]
// Then out[i][j] = centred[i][j] * b_scale[j], rounded to the `levels` if there are any. Without b_scale,
// `out` is int32 and gets centred[i][j].
struct ZeroPointSums {
  int64_t rows;
  int64_t columns;           // in whole vectors
  const int32_t* sums;       // [rows][64]
  const uint32_t* row_sums;  // of A's codes
  const int32_t* a_zero;
  uint32_t a_flip;  // what was taken from each element of A to make it signed
  uint32_t code_offset;
  const int32_t* b_zero;
  const int32_t* b_sums;  // of each column of B, less its zero point
  const float* b_scale;
  const Levels* levels;
  void* out;
  int64_t ldo;
};

// The least and the greatest of some floats and 0.
struct ValueRange {
  float lowest = 0;
  float highest = 0;
  bool is_finite = true;
};

// The k in [first, first + depth) of a strip of 8-bit or 4-bit codes, which is padded with zeros to a
// multiple of 32 k.
//
// codes   Bytes [k][64]. For e2m1, words [k / 8][64] in the layout Nibbles. No e4m3 code may be NaN.
// scales  Null, or [k / 32][64]: a weight is code * scale. For e4m3 they must be below 2^120.
//         With `offsets`, both are [64], and a weight is (code + offset) * scale rounded to `rounding`.
struct NarrowRun {
  const uint8_t* codes;
  DType type;
  int64_t first;  // this and the depth are multiples of 32
  int64_t depth;
  const void* scales;
  DType scale_type;
  const float* offsets;
  DType rounding;
};

// c[i * 64 + j] += sum over k of a[i * lda + k] * b[k][j], with b decoded in registers.
//
// Needs  1 <= rows <= Tiles::decode_rows.
// Order  Each 32 k are summed before their scale is applied.
struct NarrowProduct {
  const float* a;
  int64_t lda;
  int rows;
  NarrowRun b;
  float* c;
};

// Of each four k, a 2:4 sparse weight keeps two values, and the position of each in two bits.
//
// int8   A panel has five vectors for each 32 k. Vector 1 + f has the values of the k from 8f to 8f + 7, four
//        signed bytes for each column. Bits 2f and 2f + 1 of vector 0's bytes are their positions.
// fp16   A strip has, for each 8 k, a byte of positions for each column, and then the values [4][64].
constexpr int kSparseBlock = 32;
constexpr int kSparseBlockBytes = 5 * kVectorBytes;
constexpr int kSparseHalvesBytes = 9 * kStrip;
constexpr int kMostSparseRows = 4;

struct SparseRun {
  const uint8_t* blocks;  // the first panel's, from the first k that is wanted
  int64_t panel_bytes;
  int panels;
  int64_t depth;  // a multiple of 32
};

// c[i * 64 + j] += sum over k of a[i * lda + k] * b[k][j], exact modulo 2^32. Needs 1 <= rows <= 4.
struct SparseProduct {
  const int8_t* a;
  int64_t lda;
  int rows;
  SparseRun b;
  int32_t* c;
};

// c[i][j] += sum over pairs of k of a[i][k] * b[k][j] + a[i][k + 1] * b[k + 1][j], on bf16 operands.
//
// a, b   A word holds a pair, with the even k in its low half. Both are padded with zeros to a multiple of
//        16 pairs. Subnormal numbers count as zeros.
struct PairProduct {
  const uint32_t* a;
  int64_t lda;
  int rows;
  const uint32_t* b;  // [pairs][64]
  int64_t pairs;
  float* c;  // [rows][64]
};

// Only instruction sets that multiply bf16 have these.
struct PairTiles {
  int depth;  // how many k a product should take at a time
  // Packs floats that are exact in bf16. `count` is a multiple of 32.
  void (*pack_row)(const float* x, int64_t count, uint32_t* out);
  // Packs b[p * panel_stride + k * k_stride + j], which is bf16 or such floats, and pads it with zeros.
  void (*pack_slab)(const void* b, DType type, int64_t panel_stride, int64_t k_stride, int panels,
                    int64_t depth, uint32_t* out);
  void (*product)(const PairProduct&);
};

}  // namespace catlass::cpu
