// The microkernels' contracts. Each instruction set fills one Tiles table from the same source (all.inl).
//
// Every microkernel allocates nothing, keeps no state, and may run concurrently on disjoint outputs.
// An output element's arithmetic never depends on how many rows or panels a call covers.
#pragma once

#include <cstdint>
#include <utility>

#include "core/narrow.h"
#include "core/range.h"
#include "cpu/tile/rotated_layout.h"
#include "formats/all.h"
#include "ops/activation.h"

namespace catlass::cpu {

#define CATLASS_INLINE [[gnu::always_inline]] inline

// Floats in a vector, on every instruction set; also the columns in a panel of packed weights.
constexpr int kLanes = 16;
// Columns that a block of a general product takes at a time.
constexpr int kStripPanels = 4;
constexpr int kStrip = kStripPanels * kLanes;
// Keys that attention takes in one step.
constexpr int kKeyBlock = 128;
// Rows in a register of a matrix unit.
constexpr int kMatrixRows = 16;

// A panel holds 16 columns of a quantized weight. For each block along K it has
//   a header   16 scales, then 16 shifts if `shifted`, of type `header_type`
//   the codes  64-byte vectors, in the format's PanelLayout.
// An integer weight is (code - middle + shift) * scale, where the middle code is 8 or 128. Any other is
// level(code) * scale.
struct PanelFormat {
  int index;          // in AllFormats
  int bits;           // of a packed code
  DType header_type;  // fp16 if that loses nothing, otherwise fp32
  bool shifted;
  int header_bytes;
  int group;  // 32, or 16 under blocks of 16: the k that share an activation scale
  int64_t groups_in_block;
  int64_t panel_bytes;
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
  int32_t start[2];  // -8 and -128 times the sum: what centres unsigned 4-bit and 8-bit weights
};

// c[i][j] = sum over groups, in order, of a.scale * b.scale * dot(a.codes, b.codes - middle + shift)
//
// a      The run's groups, each for all `rows` rows: a[group * rows + i].
// c      Overwrites rows x 16 * panels floats. Needs 1 <= rows <= Tiles::int8_rows.
// Exact  The dot product is an exact integer; rounding starts when the scales are applied.
struct Int8Product {
  const Int8Group* a;
  int rows;
  PanelRun b;
  float* c;
  int64_t ldc;
  bool first_use;  // b comes from memory, so prefetching pays
};

// One group of a band of 16 rows, quantized as in Int8Group, with the codes in a matrix unit's own form.
struct alignas(64) BandGroup {
  uint16_t codes[kMatrixRows][32];
  float scales[kMatrixRows];
  float sums[kMatrixRows];
};

// Gives the bits of an Int8Product, for any number of whole bands and up to a strip of panels.
struct BandProduct {
  const BandGroup* a;  // a[band * band_stride + group], from the run's first group on
  int64_t band_stride;
  int64_t bands;
  PanelRun b;
  float* c;  // overwritten for whole bands
  int64_t ldc;
};

// Int8Product with float activations a[i * lda + k], padded to whole groups, and weights decoded in
// registers. Gives the bits of `widen` followed by a DenseProduct. Needs 1 <= rows <= Tiles::decode_rows.
struct DecodeProduct {
  const float* a;
  int64_t lda;
  int rows;
  PanelRun b;
  float* c;
  int64_t ldc;
};

// c[i][16p + j] (+)= sum over k, in order, of a[i * lda + k] * b[p * panel_stride + k * k_stride + j]
//
// Needs 1 <= rows <= Tiles::dense_rows. Strides count elements.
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
  int64_t prefetch;                     // bytes ahead of b to fetch, or 0
  const float* later_a = nullptr;       // rows * depth floats that may be fetched instead
  const int64_t* row_starts = nullptr;  // for an fp32 b, in place of k * k_stride
};

// to[o][j] = bias + sum over i of matrix[o * inputs + i] * from[i][j], for 16 or more j. A null row is zeros.
struct RowMix {
  static constexpr int kMostRows = 6;

  const float* matrix;
  int inputs;
  int outputs;
  int64_t width;
  DType from_type;
  DType to_type;
  float bias = 0;
  const void* from[kMostRows] = {};
  void* to[kMostRows] = {};
};

// Of each four k, a 2:4 sparse weight keeps two values, and the place of each in two bits.
//
// int8   A panel has five vectors for each 32 k. Vector 1 + f has the values of the k from 8f to 8f + 7, four
//        signed bytes for each column. The bits 2f and 2f + 1 of vector 0's bytes are their places.
// fp16   A strip has, for each 8 k, a byte of places for each column, and then the values [4][64].
constexpr int kSparseBlock = 32, kSparseBlockBytes = 5 * 64, kSparseHalvesBytes = 9 * kStrip;
constexpr int kMostSparseRows = 4;

struct SparseRun {
  const uint8_t* blocks;  // of the first panel, from the first k that is wanted
  int64_t panel_bytes;
  int panels;
  int64_t depth;  // a multiple of 32
};

// c[i * kStrip + j] += sum over k of a[i * lda + k] * b[k][j], exact modulo 2^32.
struct SparseProduct {
  const int8_t* a;
  int64_t lda;
  int rows;
  SparseRun b;
  int32_t* c;
};

// Some k of a strip of narrow codes, which is padded with zeros to a multiple of 32 k.
//
// codes   Bytes [k][64]; or for e2m1 32-bit words [k / 8][64], with the first k in the lowest bits.
//         No e4m3 code may be NaN.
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

// c[i * 64 + j] += sum over k of a[i * lda + k] * b[k][j], with weights decoded in registers. Each 32 k are
// summed before they are scaled. Needs 1 <= rows <= Tiles::decode_rows.
struct NarrowProduct {
  const float* a;
  int64_t lda;
  int rows;
  NarrowRun b;
  float* c;
};

// c[i][j] (+)= sum over k of a[i][k] * codes[k][j], exact modulo 2^32, for any int8 a and uint8 codes.
//
// a      From ExactTiles::pack, lda words apart.
// codes  The 8-bit vectors of a panel, without a header. depth is a multiple of 4.
// c      Overwrites or adds to rows x 16 * panels integers. Needs 1 <= rows <= ExactTiles::rows.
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
  const uint8_t* later;  // one panel to prefetch meanwhile
};

// Some blocks of 32 k of adjacent panels of a rotated weight, which has 2 to 6 bits.
struct RotatedRun {
  const uint8_t* subs;   // the first panel's, from its block 0 on
  const uint8_t* codes;  // from `first_block` on
  int64_t panel_bytes;
  int bits;
  int panels;
  int64_t first_block;
  int64_t blocks;
};

// An unpacked block has a byte for each code, and then a vector of sub-scales.
constexpr int kUnpackedBlockBytes = (kSubBlock + 4) * kLanes;

// c[i * kStrip + j] (+)= sum over k of a[i * lda + k] * level[k][j] * sub-scale[k / 32][j], exactly.
//
// a       Codes in [-127, 127]. lda is a multiple of 32.
// starts  From RotatedTiles::starts, for the bits of b. Its rows are lda / 16 words apart.
// Needs   1 <= rows <= Tiles::int8_rows. It is unpacked only if `multiplies_ahead` is false.
struct RotatedProduct {
  const int8_t* a;
  int64_t lda;
  const int32_t* starts;
  int rows;
  RotatedRun b;
  bool is_unpacked;
  int32_t* c;
  bool accumulate;
  bool streams;          // it is read faster as several streams; only for one row
  const uint8_t* later;  // if set, a cache line from here on is prefetched with each block
};

struct QuantizedRow {
  float scale;  // NaN, with codes of 0, if an element is not finite
  int32_t sum;  // of the codes
};

// out[i * stride + j] = (sums[i * kStrip + j] - raised_by * a[i].sum) * the scale of column j * a[i].scale
struct RotatedSums {
  const int32_t* sums;
  const QuantizedRow* a;
  int64_t rows;
  uint32_t raised_by;
  const uint8_t* first_panel;  // each starts with its columns' scales
  int64_t panel_bytes;
  int64_t panels;
  float* out;
  int64_t stride;
};

struct RotatedTiles {
  // Whether unpacked weights should be multiplied by their sub-scales, and go to the exact tile.
  bool multiplies_ahead;
  int panels;  // that the highest tile takes at once
  // Both pad the row with zeros to a multiple of 64. The second then rounds it to int8, with one scale.
  void (*rotate)(const float* x, int64_t count, float* out);
  QuantizedRow (*quantize)(const float* x, int64_t count, float* scratch, int8_t* codes);
  // Two words for each block, with which a tile starts its sums.
  void (*starts)(const int8_t* codes, int64_t blocks, int bits, int32_t* out);
  // Panel after panel. With `multiplies`, it writes the exact tile's vectors, each byte 128 above its weight.
  void (*unpack)(const RotatedRun&, bool multiplies, uint8_t* out);
  // One panel of such bytes, to floats out[k][16].
  void (*widen)(const uint8_t* bytes, int64_t depth, float* out);
  void (*product)(const RotatedProduct&);
  void (*scale)(const RotatedSums&);
};

// Turns one row of exact sums into numbers. First the zero points are taken out, modulo 2^32:
//   whole[j] = sums[j] - excess - row_sum * b_zero[j] - a_zero * column_sums[j]
// Then out[j] (+)= whole[j] * b_scale[j] * a_scale. Without b_scale, `out` is int32 and gets whole[j].
struct IntegerSums {
  int64_t columns;  // in whole vectors
  const int32_t* sums;
  uint32_t excess;
  const float* b_scale;
  float a_scale;
  void* out;
  bool accumulate;
  const uint32_t* b_zero = nullptr;  // if null, the last two terms are left out
  const uint32_t* column_sums = nullptr;
  uint32_t row_sum = 0;
  uint32_t a_zero = 0;
};

// What every matmul does with a block of its sums, z. Null terms are left out.
//   y = act(alpha * z + beta * c + bias + row_bias) * (up + up_bias) * out_scale + residual
// An int8 y is rounded to nearest and saturated, and is 0 for a NaN.
struct Epilogue {
  int64_t rows;
  int64_t columns;
  const void* z;
  const void* up = nullptr;
  DType z_type = DType::kFloat32;  // of z and up
  int64_t ldz;
  float alpha = 1;
  float beta = 1;
  const void* c = nullptr;
  DType c_type = DType::kNone;
  const void* bias = nullptr;
  const void* up_bias = nullptr;
  DType bias_type = DType::kFloat32;
  const float* row_bias = nullptr;
  Activation activation = Activation::kNone;
  float slope = 0;                         // of a leaky ReLU
  const ClampedSwiGlu* clamped = nullptr;  // in place of the activation; it needs `up`
  const float* out_scale = nullptr;
  const void* residual = nullptr;
  void* y;
  DType y_type;  // of the residual too
  int64_t ldy;   // of c and the residual too
};

// One row of NormArgs. `scratch` holds the width, rounded up to whole vectors.
struct NormRow {
  int64_t width;
  DType type;
  const void* x;
  const void* residual;
  const void* input_bias;
  DType weight_type;  // of the weight and the bias
  const void* weight;
  const void* bias;
  bool centered;
  float epsilon;
  void* y;
  void* sum;
  float* mean;  // these two receive one number each, if set
  float* inverse_deviation;
  float* scratch;
};

// scores[i * kKeyBlock + j] = sum over d, in order, of queries[i * size + d] * keys[j * stride + d]
//
// For fp16 keys that are read once: the bits of transpose_keys and a DenseProduct, with half the shuffles.
// Needs 1 <= rows <= Tiles::dense_rows and a size that is a multiple of 32. Scores past `count` are left
// undefined.
struct HalfScores {
  const float* queries;
  int rows;
  const uint16_t* keys;
  int64_t stride;
  int64_t count;
  int64_t size;
  float* scores;
  int64_t prefetch;  // bytes ahead of the keys to fetch, or 0
};

// A softmax in progress: the largest score so far, and the sum of exp(score - largest).
struct SoftmaxState {
  float largest;
  float total;
};

// Turns scores[first, last) of one key block into exp(score - largest), after the soft cap and the bias.
// The rest of the vectors that this range touches becomes 0.
struct SoftmaxRow {
  float* scores;
  int first;
  int last;
  float softcap;
  const float* bias;
};

// Keys and values [first, last) of a block, as an int8 cache holds them. Both ends are multiples of 16. Each
// slot is read in whole vectors of 64 bytes.
struct StoredKeys {
  const uint8_t* keys;  // these two are of the slot `first`
  const uint8_t* values;
  int64_t stride;
  int first;
  int last;
  const uint8_t* later_keys;  // if set, as many slots from these two on are prefetched
  const uint8_t* later_values;
};

// The same, ready for integer products. Each code is 128 above its level.
struct Int8Keys {
  int64_t size;                   // of a head
  int64_t width;                  // that, rounded up to 64
  int64_t groups;                 // of 32 elements, each with a scale
  uint8_t* keys = nullptr;        // [key / 16][width / 4][16][4]
  uint8_t* values = nullptr;      // [key / 4][width][4]
  float* key_scales = nullptr;    // [group][key]
  float* value_scales = nullptr;  // likewise
  float* top_scales = nullptr;    // the largest of each value's
  float* value_sums = nullptr;    // [key / 16][width]: kMiddleWeight times the sum of the levels before
};

// Merges some rows' attention over one block of keys into their states and values.
//
// A key's weight, exp(score - the row's largest in this block), is multiplied by each of its value's scales.
// These products are rounded to codes from 0 to 254, with one step for the row and the block.
// Exact  Both dot products are exact integers: 128 * 254 * 127 fits a float's mantissa.
// Needs  1 <= rows <= Tiles::int8_rows.
struct Int8Attention {
  const Int8Group* queries;  // [group][row]
  int rows;
  const Int8Keys* keys;
  const Range* seen;  // by each row
  Range any;          // the smallest range that holds those
  float softcap;
  float* scratch;  // [rows][width]
  SoftmaxState* states;
  float* values;
  int64_t value_stride;
};

// y[t][c] = act(bias[c] + sum over j, in order, of weight[j][c] * x[t + j][c]) * gate[t][c]
//
// x holds whole vectors, and rows + taps - 1 rows. The bias and the gate may be null.
struct ShortConv {
  const float* x;
  int64_t ldx;
  const float* weight;
  int64_t ldw;
  int64_t taps;
  const float* bias;
  Activation activation;
  const float* gate;
  int64_t ldg;
  int64_t rows;
  int64_t columns;
  float* y;
  int64_t ldy;
};

// For each token t in turn, with a state S of [key_size][width]:
//   u = rates[t] * (v[t] - decays[t] * k[t] @ S), or without `corrects`, rates[t] * v[t]
//   S = decays[t] * S + outer(k[t], u);  y[t] = q[t] @ S
// The bits are the same however the tokens are cut into calls. Needs tokens >= 1.
struct Recurrence {
  int64_t tokens;
  int64_t key_size;  // also the stride of q and k
  int64_t width;     // in whole vectors; also the stride of v, y and the states
  const float *q, *k, *v;
  const float *decays, *rates;
  bool corrects;
  const float* past;
  float* present;  // it may be the past
  float* scratch;  // key_size * kStrip
  float* y;
  const float* later;  // a state to prefetch meanwhile
};

// c[i][j] += sum over pairs of k of a[i][k] * b[k][j] + a[i][k + 1] * b[k + 1][j], on bf16 operands.
// Subnormal numbers count as zeros. A word holds a pair, with the even k in its low half.
struct PairProduct {
  const uint32_t* a;
  int64_t lda;
  int rows;
  const uint32_t* b;  // [pairs][64]; this and a are padded with zeros to a multiple of 16 pairs
  int64_t pairs;
  float* c;  // [rows][64]
};

// Only some instruction sets have these.
struct PairTiles {
  int depth;  // the k that a product should take at a time
  // Of floats that are bf16 numbers; `count` is a multiple of 32.
  void (*pack_row)(const float* x, int64_t count, uint32_t* out);
  // From b[p * panel_stride + k * k_stride + j], of bf16 or of such floats. What is missing becomes 0.
  void (*pack_slab)(const void* b, DType type, int64_t panel_stride, int64_t k_stride, int panels,
                    int64_t depth, uint32_t* out);
  void (*product)(const PairProduct&);
};

// Only instruction sets with a matrix unit have these.
struct BandTiles {
  int fewest_rows[2];  // from which these beat an Int8Product, with 4 bits and with 8
  // Of `count` elements of each of 16 rows.
  void (*quantize)(const void* const* rows, DType type, int64_t count, int group, BandGroup* out);
  void (*product)(const BandProduct&);
};

struct ExactTiles {
  int rows;
  int words;   // that `pack` writes for four elements
  int middle;  // the code that stands for 0
  // Packs `count` bytes, each XORed with `flip`, as int8, padded with zeros to `padded`. Returns their sum.
  uint32_t (*pack)(const uint8_t* a, uint8_t flip, int64_t count, int64_t padded, int32_t* out);
  void (*product)(const ExactProduct&);
  // On a matrix unit, if any: for any number of rows, and a depth that is a positive multiple of 64.
  // It prefetches as many panels from `later` as it reads, unless that is `codes`.
  void (*tall_product)(const ExactProduct&) = nullptr;
};

struct Tiles {
  int int8_rows;
  int decode_rows;
  int most_decoded_rows;  // with more, it is faster to widen a weight once than to decode it for each tile
  int dense_rows;
  ExactTiles exact;
  ExactTiles exact_nibbles;  // for codes below 16, which some instruction sets multiply faster
  RotatedTiles rotated;

  void (*convert)(const void* from, DType from_type, void* to, DType to_type, int64_t count);

  // out[i * 64 + j] = from[starts[i] + j], for up to 64 columns, with zeros to the end of their last vector.
  void (*gather_rows)(const void* from, DType type, const int64_t* starts, int64_t rows, int64_t columns,
                      float* out);

  // Quantizes `count` elements in groups of `group` into out[0], out[stride], ...; the last is zero-padded.
  // A group with an infinity or a NaN gets a NaN scale.
  void (*quantize)(const void* x, DType type, int64_t count, int group, Int8Group* out, int64_t stride);
  // Quantizes x * smooth, or x if that is null, with one scale, which it returns: NaN, with codes of 0, if an
  // element is not finite. `codes` holds whole vectors.
  float (*quantize_row)(const void* x, DType type, const float* smooth, int64_t count, int8_t* codes);
  void (*int8_product)(const Int8Product&);
  void (*decode_product)(const DecodeProduct&);
  // Decodes to floats out[panel][k][16].
  void (*widen)(const PanelRun&, float* out);
  void (*dense_product)(const DenseProduct&);
  void (*narrow_product)(const NarrowProduct&);
  // Decodes to floats out[k][64].
  void (*widen_strip)(const NarrowRun&, float* out);
  // Of int8, e4m3 or e5m2. Both arrays hold whole vectors.
  void (*widen_codes)(const uint8_t* codes, DType type, int64_t count, float* out);
  // Of a key or a value in an int8 cache.
  void (*widen_cached)(const uint8_t* stored, int64_t size, float* out);
  void (*narrow_cached)(const float* x, int64_t size, int8_t* stored);
  // One byte for each x / divisor, as `narrow` rounds it.
  void (*narrow_codes)(const float* x, float divisor, DType type, int64_t count, uint8_t* codes);
  // NaN if any element is.
  float (*largest_magnitude)(const void* x, DType type, int64_t count);
  float (*dot)(const float* a, const void* b, DType b_type, int64_t count);
  void (*add_scaled_row)(const void* x, DType type, float factor, int64_t count, float* sums);
  // Each 64-byte vector of nibbles becomes two of bytes: the low nibbles, then the high ones.
  void (*widen_nibbles)(const uint8_t* nibbles, int64_t vectors, uint8_t* out);
  // To the vectors of ExactProduct, with panels so far apart, and to floats out[k][64].
  void (*expand_sparse)(const SparseRun&, uint8_t* out, int64_t panel_bytes);
  void (*expand_sparse_halves)(const uint8_t* pairs, int64_t depth, float* out);
  // Null unless the instruction set multiplies whole bytes, and shuffles them.
  void (*sparse_product)(const SparseProduct&);
  void (*mix_rows)(const RowMix&);
  void (*scale_integers)(const IntegerSums&);
  void (*epilogue)(const Epilogue&);
  void (*norm)(const NormRow&);

  // out[d][j] = keys[j][d] for 16 keys; out holds `size` rounded up to whole vectors.
  void (*transpose_keys)(const void* const* keys, DType type, int64_t size, float* out);
  void (*half_scores)(const HalfScores&);
  SoftmaxState (*softmax)(const SoftmaxRow&);
  // Folds one block's state and weighted values into a row's. `size` is in whole vectors.
  void (*merge)(SoftmaxState& state, float* values, SoftmaxState block, const float* block_values,
                int64_t size);
  void (*pack_int8_block)(const StoredKeys&, const Int8Keys&);
  void (*int8_attention)(const Int8Attention&);

  void (*short_conv)(const ShortConv&);
  void (*recur)(const Recurrence&);

  // Loops that show the machine's limits. The first two return the operations done; all feed `sink`.
  int64_t (*probe_int8)(int64_t rounds, float* sink);
  int64_t (*probe_fp32)(int64_t rounds, float* sink);
  void (*probe_read)(const float* data, int64_t count, int streams, float* sink);

  // Up to this height, an Int8Product streams faster without prefetching.
  int unaided_rows = 0;
  // Whether a DenseProduct gains from `later_a`.
  bool fetches_rows = false;
  const PairTiles* pairs = nullptr;
  const BandTiles* bands = nullptr;

  bool has_matrix_unit() const { return bands; }
};

extern const Tiles kPortableTiles;
extern const Tiles kAvx2Tiles;
extern const Tiles kAvxVnniTiles;
extern const Tiles kAvx512Tiles;
extern const Tiles kAvx512VnniTiles;
extern const PairTiles kAvx512Bf16Tiles;
extern const BandTiles kAmxBandTiles;
void amx_exact_product(const ExactProduct&);
void amx_pair_product(const PairProduct&);
int64_t amx_probe_int8(int64_t rounds, float* sink);
extern const Tiles kNeonTiles;
extern const Tiles kI8mmTiles;

}  // namespace catlass::cpu
