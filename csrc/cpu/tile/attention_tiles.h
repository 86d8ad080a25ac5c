// The contracts of attention's tiles. Each works on one block of keys.
#pragma once

#include "core/range.h"
#include "cpu/tile/linear_tiles.h"

namespace catlass::cpu {

constexpr int kKeyBlock = 128;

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

// A softmax in progress: the largest score so far, and the sum of exp(score - largest).
struct SoftmaxState {
  float largest;
  float total;
};

// Applies the soft cap and the bias to scores[first, last), and turns them into exp(score - largest).
// Other scores in the same vectors become 0.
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
  const uint8_t* keys;  // this and `values` point to the slot `first`
  const uint8_t* values;
  int64_t stride;
  int first;
  int last;
  const uint8_t* next_keys;  // if these two are set, as many slots from there on are prefetched
  const uint8_t* next_values;
};

// A block of keys and values, packed for integer products. Each code is 128 above its level. Packing
// continues value_sums from the row of its first key, which the caller sets.
struct Int8Keys {
  int64_t size;                   // of a head
  int64_t width;                  // the size, rounded up to 64
  int64_t groups;                 // of 32 elements, each with a scale
  uint8_t* keys = nullptr;        // [key / 16][width / 4][16][4]
  uint8_t* values = nullptr;      // [key / 4][width][4]
  float* key_scales = nullptr;    // [group][key]
  float* value_scales = nullptr;  // [group][key]
  float* top_scales = nullptr;    // [key]: the largest of the value's scales
  float* value_sums =
      nullptr;  // [key / 16][width]: kMiddleWeight times the sum of all earlier values' levels
};

// Attends some queries to one block of keys, and merges the result into their `states` and `values`.
//
// Rounds  A key's weight, exp(score - the row's largest in this block), is multiplied by each of its value's
//         scales. These products become codes from 0 to 254, with one step for the row and the block.
// Exact   Both dot products are exact integers: 128 * 254 * 127 fits a float's mantissa.
// Needs   1 <= rows <= Tiles::int8_rows.
struct Int8Attention {
  const Int8Group* queries;  // [group][row]
  int rows;
  const Int8Keys* keys;
  const Range* seen;  // the keys that each row attends to
  Range any;          // the smallest range that covers all of `seen`
  float softcap;
  float* scratch;  // [rows][width]
  SoftmaxState* states;
  float* values;
  int64_t value_stride;
};

}  // namespace catlass::cpu
