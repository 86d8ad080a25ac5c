// The contracts of the tiles that multiply activations by the panels of a quantized weight.
#pragma once

#include "formats/all.h"

namespace catlass::cpu {

// Rows in a register of a matrix unit, such as AMX.
constexpr int kMatrixRows = 16;

// A panel holds 16 columns of a quantized weight. For each block along K it has
//   a header   16 scales, then 16 shifts if `shifted`, of type `header_type`
//   the codes  vectors in the format's PanelLayout.
// A header of int8 holds scales that are powers of two: e stands for 2^(e - 1), and is at least -126.
// An integer weight is (code - middle + shift) * scale, where the middle code is 8 or 128. Any other is
// level(code) * scale. A rotated weight's panel is one such block (formats/rotated_panels.h).
struct PanelFormat {
  int index;          // in AllFormats
  int bits;           // of a packed code
  DType header_type;  // the first of int8, fp16 and fp32 that loses nothing
  bool shifted;
  int header_bytes;
  int group;  // the k that share an activation scale: 32, or 16 under blocks of 16
  int64_t groups_in_block;
  int64_t panel_bytes;
  bool is_e2m1 = false;
};

// Groups [first_group, first_group + groups) of `panels` adjacent panels.
struct PanelRun {
  const uint8_t* data;
  PanelFormat format;
  int panels;
  int64_t first_group;
  int64_t groups;
};

// One group of one row of activations, quantized: x is about scale * code, with codes in [-127, 127].
struct Int8Group {
  int8_t codes[32];
  float scale;
  float sum;         // of the codes
  int32_t start[2];  // -8 and -128 times the sum. Starting from these centres 4-bit and 8-bit weights.
};

// c[i][j] = sum over groups, in order, of a.scale * b.scale * dot(a.codes, b.codes - middle + shift)
//
// a      The run's groups, each for all rows: a[group * rows + i].
// b      Integers, or e2m1, whose levels are doubled to make them integers and whose scales are halved.
// c      Overwrites rows x 16 * panels floats.
// Needs  1 <= rows <= Tiles::int8_rows.
// Exact  The dot product is an exact integer; rounding starts when the scales are applied.
struct Int8Product {
  const Int8Group* a;
  int rows;
  PanelRun b;
  float* c;
  int64_t ldc;
  bool prefetches;       // set this when b is not in the cache yet
  bool streams = false;  // read several panels from memory side by side; only for one row
};

// An Int8Group for each row of a band of 16 rows, with the codes in the form that a matrix unit reads.
struct alignas(64) BandGroup {
  uint16_t codes[kMatrixRows][32];
  float scales[kMatrixRows];
  float sums[kMatrixRows];
};

// An Int8Product on a matrix unit, with the same bits.
//
// a      a[band * band_stride + group], from the run's first group on.
// c      Overwrites whole bands of 16 rows.
// Needs  At most four panels.
struct BandProduct {
  const BandGroup* a;
  int64_t band_stride;
  int64_t bands;
  PanelRun b;
  float* c;
  int64_t ldc;
};

// Only instruction sets with a matrix unit have these.
struct BandTiles {
  int fewest_rows[2];  // the row counts from which these beat an Int8Product, with 4 bits and with 8
  // Quantizes `count` elements of each of 16 rows.
  void (*quantize)(const void* const* rows, DType type, int64_t count, int group, BandGroup* out);
  void (*product)(const BandProduct&);
};

// c[i][j] = sum over k, in order, of a[i * lda + k] * b[k][j], with b decoded in registers.
//
// a      Floats, padded with zeros to whole groups.
// c      Overwrites rows x 16 * panels floats, with the bits of Tiles::widen followed by a DenseProduct.
// Needs  1 <= rows <= Tiles::decode_rows.
struct DecodeProduct {
  const float* a;
  int64_t lda;
  int rows;
  PanelRun b;
  float* c;
  int64_t ldc;
};

// Blocks [first_block, first_block + blocks) of adjacent panels of a rotated weight with 2 to 6 bits.
struct RotatedRun {
  const uint8_t* sub_scales;  // the first panel's, from block 0 on
  const uint8_t* codes;       // the first panel's, from `first_block` on
  int64_t panel_bytes;
  int format;  // the index in AllFormats
  int panels;
  int64_t first_block;
  int64_t blocks;
};

// An unpacked block has a byte for each code, and then a vector of sub-scales.
constexpr int kUnpackedBlockBytes = kSubBlock * kLanes + kVectorBytes;

// c[i * 64 + j] (+)= sum over k of a[i * lda + k] * level[k][j] * sub-scale[k / 32][j]
//
// a       Codes in [-127, 127]. lda is a multiple of 32.
// starts  From RotatedTiles::starts, for the bits of b. Its rows are lda / 16 words apart.
// b       Packed, or from RotatedTiles::unpack on an instruction set that does not fold sub-scales.
// Needs   1 <= rows <= Tiles::int8_rows.
// Exact   Each product is at most 127 * 128, and K is at most 2^17, so the sum fits int32.
struct RotatedProduct {
  const int8_t* a;
  int64_t lda;
  const int32_t* starts;
  int rows;
  RotatedRun b;
  bool is_unpacked;
  int32_t* c;
  bool accumulate;
  bool streams;             // read several panels from memory side by side; only for one row
  const uint8_t* prefetch;  // if set, each block prefetches one more cache line from here on
};

struct QuantizedRow {
  float scale;  // NaN if an element is not finite; the codes are then 0
  int32_t sum;  // of the codes
};

// out[i * stride + j] = (sums[i * 64 + j] - code_offset * a[i].sum) * the scale of column j * a[i].scale
struct RotatedSums {
  const int32_t* sums;
  const QuantizedRow* a;
  int64_t rows;
  uint32_t code_offset;        // what was added to each weight to make it unsigned
  const uint8_t* first_panel;  // each panel starts with its columns' scales
  int64_t panel_bytes;
  int64_t panels;
  float* out;
  int64_t stride;
};

// c[i * ldc + j] = (sum over k of a[i][k] * level[k][j] * sub-scale[k / 32][j]) * column j's scale * row i's
//
// a          Codes in [-127, 127], from k = 0 on: a[k / 64 * group_stride + i * 64 + k % 64].
// quantized  Each row's scale, and the sum of its codes over the run's k.
// folded     If set, [panel][k / 4][16][4] bytes of 128 + level * sub-scale. The tile writes them, or with
//            `is_folded` reads them in place of b's codes.
// Needs      1 <= rows <= FoldedTiles::rows, and more than half as many to write `folded`.
// Exact      The bits are those of a RotatedProduct and its RotatedSums.
struct FoldedProduct {
  const int8_t* a;
  int64_t group_stride;
  const QuantizedRow* quantized;
  int rows;
  RotatedRun b;
  const uint8_t* scales;  // the first panel's
  uint8_t* folded;
  bool is_folded;
  float* c;
  int64_t ldc;
  const uint8_t* prefetch;
  int64_t pace;  // the bytes by which `prefetch` moves on, for each four k of each panel
};

// All zeros, unless the instruction set has such a tile. That then replaces its RotatedProduct.
struct FoldedTiles {
  int rows;
  int (*panels)(int rows);  // that a tile reads side by side
  void (*product)(const FoldedProduct&);
};

struct RotatedTiles {
  // Whether this instruction set multiplies whole bytes at full speed. If so, unpacking should fold the
  // sub-scales into the weights, which then go to an ExactProduct.
  bool folds_sub_scales;
  int panels;  // how many the tallest tile takes at once
  // Both pad a row with zeros to a multiple of 64, and rotate it. `quantize` then rounds it to int8, and
  // writes each 64 codes `group_stride` bytes after those before them.
  void (*rotate)(const float* x, int64_t count, float* out);
  QuantizedRow (*quantize)(const float* x, int64_t count, float* scratch, int8_t* codes,
                           int64_t group_stride);
  // Writes two words for each block of a row. A tile starts its sums from them, which centres the codes.
  void (*starts)(const int8_t* codes, int64_t blocks, int bits, int32_t* out);
  // Unpacks panel after panel. With `folds`, each byte is 128 + level * sub-scale, laid out for ExactProduct.
  void (*unpack)(const RotatedRun&, bool folds, uint8_t* out);
  // Decodes one panel of such folded bytes to floats out[k][16].
  void (*widen)(const uint8_t* bytes, int64_t depth, float* out);
  void (*product)(const RotatedProduct&);
  void (*scale)(const RotatedSums&);
};

}  // namespace catlass::cpu
