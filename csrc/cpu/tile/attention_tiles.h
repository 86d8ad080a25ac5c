// The contracts of attention's tiles. Each works on one block of keys.
#pragma once

#include "core/range.h"
#include "cpu/tile/linear_tiles.h"

namespace catlass::cpu {

constexpr int kKeyBlock = 128;
constexpr int kMostBandRows = 8;  // that an attention tile takes through its steps together
constexpr int kTopWeight = 2 * kMiddleWeight;

// scores[i * kKeyBlock + j] = sum over d, in order, of queries[i * size + d] * keys[j * stride + d]
//
// keys    `count` keys in fp16. For keys that are read once, this tile gives the bits of transpose_keys and a
//         DenseProduct with half the shuffles.
// scores  Those past `count` are left undefined.
// Needs   1 <= rows <= Tiles::dense_rows; size is a multiple of 32.
struct HalfScores {
  const float* queries;
  int rows;
  const uint16_t* keys;
  int64_t stride;
  int64_t count;
  int64_t size;
  float* scores;
  int64_t prefetch;  // how many bytes ahead of the keys to prefetch
};

// A softmax in progress: the largest score so far, and the sum of exp(score - largest). With integer
// products, `largest` is the largest score + log(step); any such offset gives the same softmax.
struct SoftmaxState {
  float largest;
  float total;
};

// For each row of a band, applies the soft cap and the bias to the scores of the keys that it sees, and turns
// them into exp(score - largest). Other scores in the same vectors become 0.
struct SoftmaxBand {
  float* scores;  // [row][kKeyBlock]
  int rows;
  const Range* seen;  // a row that sees no key is left alone
  float softcap;
  const float* const* biases;  // of each row, or null
  SoftmaxState* states;
};

// Folds one block's softmax states and weighted values into those of up to kMostBandRows rows.
struct BandMerge {
  int rows;
  int64_t size;  // of a row of values, in whole vectors
  SoftmaxState* states;
  float* values;
  const SoftmaxState* block_states;
  const float* block_values;
  const Range* seen = nullptr;  // if set, a row that sees no key is left alone
};

// out = scale * x for `count` tokens, after the first `pairs` pairs have been turned as Rotary describes.
// `out` may be `x`.
struct HeadRotation {
  const float* x;
  int64_t size;
  const float* cos;  // [count][pairs]
  const float* sin;
  int64_t pairs;
  bool interleaved;
  float scale;
  float* out;
  int64_t count = 1;
  int64_t x_stride = 0;
  int64_t out_stride = 0;
};

// Takes the mean of some rows from all of them, and writes them as an int8 cache holds them.
struct CentredRows {
  const float* rows;
  int64_t stride;  // in whole vectors
  int64_t count;
  int64_t size;
  Range averaged;  // if it is empty, the mean is 0
  float* mean;     // `stride` floats
  int8_t* stored;
  int64_t stored_stride;
};

// The keys and values that will be needed next. The int8 tiles prefetch them a line at a time, all through
// their work, since a CPU drops prefetches that come in a burst.
struct Upcoming {
  const char* keys = nullptr;
  const char* values = nullptr;
  int64_t bytes = 0;    // of each of the two
  int64_t fetched = 0;  // so far
};

// Keys and values [first, last) of a block, as an int8 cache holds them. Both ends are multiples of 16. The
// codes of each slot are read in whole vectors of 64 bytes.
struct StoredKeys {
  const uint8_t* keys;
  const uint8_t* values;
  const int64_t* offsets;  // for each key of the block, the bytes from `keys` and `values` to its slot
  int first;
  int last;
};

// With integer products, the softmax takes 2^x as 2^n * kFactor * (r^3 + kSquare r^2 + kLinear r +
// kConstant), where n is the integer nearest to x, and r the rest. That is within 1.1e-4, and has no jumps.
struct RoughExp2 {
  static constexpr float kFactor = 0.0550091024f;
  static constexpr float kSquare = 4.40311468f;
  static constexpr float kLinear = 12.6030589f;
  static constexpr float kConstant = 1 / kFactor;
};

// A block of keys and values, packed for integer products. A key's *step* is the largest of its value's
// scales over kTopWeight.
struct Int8Keys {
  int64_t size;                    // of a head
  int64_t width;                   // the size, rounded up to 64
  int64_t groups;                  // of 32 elements, each with a scale
  uint8_t* keys = nullptr;         // [key / 16][width / 4][16][4], each code 128 above its level
  uint8_t* values = nullptr;       // [key / 4][width][4]
  float* key_scales = nullptr;     // [group][key], times log2(e)
  float* value_scales = nullptr;   // [group][key], in steps, times RoughExp2::kFactor
  float* log_steps = nullptr;      // [key]: log2(step)
  float* inverse_steps = nullptr;  // [key], times the same
  float* value_sums = nullptr;     // [key / 16][width], only for instruction sets that centre the weights
};

// Attends some queries to one block of keys, and merges the result into their `states` and `values`.
//
// Rounds  A key's weight, exp(score), is multiplied by each of its value's scales. These products become
//         codes from 0 to kTopWeight, with one step for the row and the block.
// Exact   Both dot products are exact integers: 128 * 254 * 127 fits a float's mantissa.
struct Int8Attention {
  const Int8Group* queries;  // [group][row]
  int64_t group_stride;
  int64_t rows;
  Int8Keys keys;
  const Range* visible;  // the keys that each row attends to, in this block and in others
  bool sees_all;         // set this only if every row sees the whole block
  int64_t first_key;     // of the block
  float softcap;
  int8_t* codes;  // scratch, [group][kMostBandRows][kKeyBlock]
  SoftmaxState* states;
  float* values;
  int64_t value_stride;
};

}  // namespace catlass::cpu
