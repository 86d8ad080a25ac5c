// The table of microkernels, which we call tiles. Each instruction set fills one from the same source
// (generic/all.inl). The contracts are beside their arguments, in the headers below.
//
// Every tile allocates nothing, keeps no state, and may run concurrently on disjoint outputs. An output
// element's arithmetic never depends on how many rows or panels a call covers.
#pragma once

#include <utility>

#include "cpu/tile/attention_tiles.h"
#include "cpu/tile/gguf_tiles.h"
#include "cpu/tile/linear_tiles.h"
#include "cpu/tile/product_tiles.h"
#include "cpu/tile/row_tiles.h"

namespace catlass::cpu {

struct Tiles {
  // The most rows that one call of an Int8Product, a DecodeProduct and a DenseProduct may have.
  int int8_rows;
  int decode_rows;
  int dense_rows;
  // With more rows, widening a weight once is faster than decoding it for each band of rows.
  int most_decoded_rows;

  // linear_tiles.h
  RotatedTiles rotated;
  FoldedTiles folded;
  // Quantizes `count` elements in groups of `group` into out[0], out[stride], ...; the last is zero-padded.
  // A group with an infinity or a NaN gets a NaN scale.
  void (*quantize)(const void* x, DType type, int64_t count, int group, Int8Group* out, int64_t stride);
  void (*int8_product)(const Int8Product&);
  void (*decode_product)(const DecodeProduct&);
  // Decodes panels to floats out[panel][k][16].
  void (*widen)(const PanelRun&, float* out);

  GgufTiles gguf;  // gguf_tiles.h

  // product_tiles.h
  ExactTiles exact;
  ExactTiles exact_nibbles;  // for codes below 16, which some instruction sets multiply faster
  void (*scale_integers)(const IntegerSums&);
  void (*remove_zero_points)(const ZeroPointSums&);
  ValueRange (*value_range)(const float* x, int64_t count);
  // Writes round(x / step) + zero_point, saturated. A NaN gives 0.
  void (*quantize_uint8)(const float* x, int64_t count, float step, float zero_point, uint8_t* codes);
  void (*dense_product)(const DenseProduct&);
  void (*narrow_product)(const NarrowProduct&);
  // Decodes a strip to floats out[k][64].
  void (*widen_strip)(const NarrowRun&, float* out);
  // Turns each vector of nibbles into two of bytes: the low nibbles, then the high ones.
  void (*widen_nibbles)(const uint8_t* nibbles, int64_t vectors, uint8_t* out);
  // These two put a sparse weight's zeros back: int8 as ExactProduct's panels, and fp16 as floats out[k][64].
  void (*expand_sparse)(const SparseRun&, uint8_t* out, int64_t panel_bytes);
  void (*expand_sparse_halves)(const uint8_t* pairs, int64_t depth, float* out);
  // Null unless the instruction set has full-range int8 dot products (as VNNI does) and byte shuffles.
  void (*sparse_product)(const SparseProduct&);

  // row_tiles.h
  void (*convert)(const void* from, DType from_type, void* to, DType to_type, int64_t count);
  // Copies up to 64 columns from each `starts[i]` into row i of floats out[rows][64], zero-padded to 16s.
  void (*gather_rows)(const void* from, DType type, const int64_t* starts, int64_t rows, int64_t columns,
                      float* out);
  // Quantizes x * smooth, or x if `smooth` is null, and returns the row's one scale. If an element is not
  // finite, the scale is NaN and the codes are 0. `codes` holds whole vectors.
  float (*quantize_row)(const void* x, DType type, const float* smooth, int64_t count, int8_t* codes);
  // Decodes int8, e4m3 or e5m2. Both arrays hold whole vectors.
  void (*widen_codes)(const uint8_t* codes, DType type, int64_t count, float* out);
  // Writes one byte for each x / divisor, as `narrow` rounds it.
  void (*narrow_codes)(const float* x, float divisor, DType type, int64_t count, uint8_t* codes);
  // Returns NaN if any element is NaN.
  float (*largest_magnitude)(const void* x, DType type, int64_t count);
  float (*dot)(const float* a, const void* b, DType b_type, int64_t count);
  void (*add_scaled_row)(const void* x, DType type, float factor, int64_t count, float* sums);
  void (*mix_rows)(const RowMix&);
  void (*epilogue)(const Epilogue&);
  void (*norm)(const NormRow&);
  void (*short_conv)(const ShortConv&);
  void (*recur)(const Recurrence&);

  // attention_tiles.h
  // These two decode and encode one key or value of an int8 cache.
  void (*widen_cached)(const uint8_t* stored, int64_t size, float* out);
  void (*narrow_cached)(const float* x, int64_t size, int8_t* stored);
  void (*narrow_centred)(const CentredRows&);
  // out[d][j] = keys[j][d] for 16 keys; out holds `size` rounded up to whole vectors.
  void (*transpose_keys)(const void* const* keys, DType type, int64_t size, float* out);
  void (*half_scores)(const HalfScores&);
  void (*softmax)(const SoftmaxBand&);
  void (*merge)(const BandMerge&);
  void (*rotate_head)(const HeadRotation&);
  // Writes factor * values. `values` holds whole vectors.
  void (*store_scaled)(const float* values, float factor, void* to, DType type, int64_t count);
  void (*pack_int8_block)(const StoredKeys&, const Int8Keys&, Upcoming&);
  void (*int8_attention)(const Int8Attention&, Upcoming&);

  // Loops that measure the machine's peak speed. The first two return the number of operations done. All
  // add to `sink`, so that the compiler keeps their work.
  int64_t (*probe_int8)(int64_t rounds, float* sink);
  int64_t (*probe_fp32)(int64_t rounds, float* sink);
  void (*probe_read)(const float* data, int64_t count, int streams, float* sink);

  // The rest depends on the CPU's model, and cpu/isa.cpp sets it.
  bool reads_one_stream = false;  // whether a single row is fastest with one panel at a time
  bool prefetches_a = false;      // whether a DenseProduct gains from `next_a`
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
