// Rows of int8, and their exact products with panels of 8-bit codes.
#pragma once

#include <span>

#include "cpu/block/prefetch.h"
#include "cpu/tile/tiles.h"

namespace catlass::cpu {

// The panels of one strip, from the first k that is wanted.
struct ExactPanels {
  const uint8_t* codes;
  int64_t panel_bytes;
  int panels;
  std::span<const uint8_t> prefetch = {};  // the weights that will be needed next
  bool is_in_memory = false;               // and not in the cache
  // Where the rows of a block come in several calls, the bands of the other calls share the prefetching.
  int64_t bands_before = 0;
  int64_t bands_after = 0;

  // For panels that are read where they were packed, with the next strip's behind them.
  static ExactPanels packed(const uint8_t* codes, int64_t panel_bytes, int panels) {
    return {codes, panel_bytes, panels, std::span(codes + panels * panel_bytes, panels * panel_bytes), true};
  }
};

// Rows in the form that ExactTiles::pack gives them.
struct ExactRowsView {
  const ExactTiles& tiles;
  int32_t* words;
  int64_t stride;

  int32_t* at(int64_t row, int64_t k) const { return words + row * stride + k / 4 * tiles.words; }
  // Writes, or adds to, sums[row - rows.begin][kStrip]. `depth` starts on a multiple of 4.
  void multiply(Range rows, Range depth, const ExactPanels& b, int32_t* sums, bool accumulate,
                const BlockOutput& output = {}) const;
};

// Owns such rows, and keeps the sum of each `chunk` codes of a row.
class ExactRows : public ExactRowsView {
 public:
  // `chunk` is a multiple of 32, or at least k.
  ExactRows(int64_t rows, int64_t k, int64_t chunk, const ExactTiles& tiles);

  // Stores a row's codes, each XORed with `flip`.
  void set(int64_t row, const void* codes, uint8_t flip = 0) const;
  // The sum of a row's codes over whole chunks.
  uint32_t sum(int64_t row, Range depth) const;

 private:
  int64_t k_;
  int64_t chunk_;
  int64_t chunks_;
  Buffer<int32_t> memory_;
  Buffer<uint32_t> sums_;
};

}  // namespace catlass::cpu
