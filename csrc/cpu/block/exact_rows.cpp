#include "cpu/block/exact_rows.h"

#include <numeric>

namespace catlass::cpu {

void ExactRowsView::multiply(Range rows, Range depth, const ExactPanels& b, int32_t* sums, bool accumulate,
                             const BlockOutput& output) const {
  // A matrix unit takes all rows at once, but only multiples of 64 k.
  const int64_t tall_depth = tiles.tall_product && rows.size() > tiles.rows ? depth.size() / 64 * 64 : 0;
  if (tall_depth > 0) {
    tiles.tall_product({at(rows.begin, depth.begin), stride, static_cast<int>(rows.size()), b.codes,
                        b.panel_bytes, b.panels, tall_depth, sums, kStrip, accumulate,
                        b.prefetch.empty() ? b.codes : b.prefetch.data()});
    if (tall_depth == depth.size()) return;
    return multiply(rows, {depth.begin + tall_depth, depth.end},
                    {b.codes + tall_depth * kLanes, b.panel_bytes, b.panels}, sums, true);
  }
  // A single band reads the panels one by one, as one stream from memory. Several bands each prefetch one
  // panel's worth of the next weights.
  const bool streams = b.is_in_memory && rows.size() <= tiles.rows && b.bands_before + b.bands_after == 0;
  const int at_once = streams ? 1 : b.panels;
  int64_t prefetched = b.bands_before * b.panel_bytes;
  for (const Range band : Chunks{rows, tiles.rows}) {
    const uint8_t* next = prefetched < std::ssize(b.prefetch) ? b.prefetch.data() + prefetched : b.codes;
    prefetched += b.panel_bytes;
    output.prefetch_rows(band);
    for (int panel = 0; panel < b.panels; panel += at_once) {
      const uint8_t* codes = b.codes + panel * b.panel_bytes;
      tiles.product({at(band.begin, depth.begin), stride, static_cast<int>(band.size()), codes, b.panel_bytes,
                     at_once, round_up(depth.size(), 4),
                     sums + (band.begin - rows.begin) * kStrip + panel * kLanes, kStrip, accumulate,
                     streams ? codes + 4096 : next});
    }
  }
}

// The extra cache line in the stride keeps the rows of a tile in different sets of the L1 cache.
ExactRows::ExactRows(int64_t rows, int64_t k, int64_t chunk, const ExactTiles& tiles)
    : ExactRowsView{tiles, nullptr, round_up(k, 64) / 4 * tiles.words + kLanes},
      k_(k),
      chunk_(std::max<int64_t>(chunk, 1)),
      chunks_(ceil_div(k, chunk_)),
      memory_(checked_product(rows, stride)),
      sums_(rows * chunks_) {
  words = memory_.data();
}

void ExactRows::set(int64_t row, const void* codes, uint8_t flip) const {
  uint32_t* sum = sums_.data() + row * chunks_;
  for (const Range depth : Chunks{{0, k_}, chunk_}) {
    *sum++ = tiles.pack(static_cast<const uint8_t*>(codes) + depth.begin, flip, depth.size(),
                        round_up(depth.size(), 32), at(row, depth.begin));
  }
}

uint32_t ExactRows::sum(int64_t row, Range depth) const {
  if (chunks_ == 1) return sums_.data()[row];
  const uint32_t* sums = sums_.data() + row * chunks_;
  return std::accumulate(sums + depth.begin / chunk_, sums + ceil_div(depth.end, chunk_), 0u);
}

}  // namespace catlass::cpu
