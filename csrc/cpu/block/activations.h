// The left operand of a linear op, in the forms that the tiles read.
#pragma once

#include "core/buffer.h"
#include "core/executor.h"
#include "cpu/block/prefetch.h"
#include "cpu/tile/tiles.h"
#include "ops/linear.h"

namespace catlass::cpu {

// Rows quantized in groups, and interleaved in bands of the int8 tile's height; the last band may be lower.
class Int8Rows {
 public:
  Int8Rows(const Rows& x, int group, const Tiles& tiles, const Executor& executor);

  // For a whole band.
  const Int8Group* at(Range band, int64_t first_group) const {
    return groups_.data() + band.begin * groups_in_row_ + first_group * band.size();
  }

 private:
  int64_t groups_in_row_;
  Buffer<Int8Group> groups_;
};

// The same for a matrix unit. The last band is filled up with copies of the last row.
class BandRows {
 public:
  BandRows(const Rows& x, int group, const BandTiles& tiles, const Executor& executor);

  const BandGroup* at(int64_t row, int64_t first_group) const {
    return groups_.data() + row / kMatrixRows * stride + first_group;
  }

  const int64_t stride;

 private:
  Buffer<BandGroup> groups_;
};

// The panels of one strip for the exact tile, from the first k that is wanted.
struct ExactPanels {
  const uint8_t* codes;
  int64_t panel_bytes;
  int panels;
  bool cold;  // they come from memory, and the next strip's lie behind them
};

// Rows of int8 for the exact tile, with the sum of each stretch of `chunk` codes.
class ExactRows {
 public:
  // `chunk` is a multiple of 32, or at least k.
  ExactRows(int64_t rows, int64_t k, int64_t chunk, const ExactTiles& tiles);

  // Takes each code XORed with `flip`.
  void set(int64_t row, const void* codes, uint8_t flip = 0) const;
  // Into sums[row][kStrip]. `depth` starts on a multiple of 4.
  void multiply(Range rows, Range depth, const ExactPanels& b, int32_t* sums, bool accumulate,
                const BlockOutput& output = {}) const;
  // Only for tiles that take a byte for each code.
  const int8_t* codes(int64_t row, int64_t k) const { return reinterpret_cast<const int8_t*>(at(row, k)); }
  // Of whole chunks.
  uint32_t sum(int64_t row, Range depth) const;

  // What the products exceed those of centred codes by.
  uint32_t excess(int64_t row, Range depth) const { return tiles_.middle * sum(row, depth); }

  const int64_t stride;

 private:
  int32_t* at(int64_t row, int64_t k) const { return words_.data() + row * stride + k / 4 * tiles_.words; }

  const ExactTiles& tiles_;
  int64_t k_, chunk_, chunks_;
  Buffer<int32_t> words_;
  Buffer<uint32_t> sums_;
};

// Rows quantized with one scale each.
struct TokenRows : ExactRows {
  TokenRows(const Rows& x, int64_t chunk, const Tiles& tiles, const Executor& executor);

  Buffer<float> scales;
};

// Rows of fp32, zero-padded to a multiple of `unit`. Copies only if the input is not like that already.
class FloatRows {
 public:
  FloatRows(const Rows& x, int64_t unit, const Tiles& tiles, const Executor& executor);

  const float* at(int64_t row, int64_t k) const { return data_ + row * stride + k; }

  const int64_t stride;

 private:
  Buffer<float> copy_;
  const float* data_;
};

}  // namespace catlass::cpu
