#include "cpu/block/activations.h"

#include <numeric>

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {

Int8Rows::Int8Rows(const Rows& x, int group, const Tiles& tiles, const Executor& executor)
    : groups_in_row_(ceil_div(x.width(), group)), groups_(x.count() * groups_in_row_) {
  const int64_t rows = x.count(), k = x.width();
  const int64_t bands = ceil_div(rows, tiles.int8_rows);
  for_each_item(executor, lanes_for_elements(executor, rows * k), bands, [&](int, int64_t index) {
    const Range band = piece(rows, tiles.int8_rows, index);
    Int8Group* out = groups_.data() + band.begin * groups_in_row_;
    for (int64_t row = band.begin; row < band.end; ++row) {
      tiles.quantize(x.at(row), x.tensor.dtype, k, group, out++, band.size());
    }
  });
}

BandRows::BandRows(const Rows& x, int group, const BandTiles& tiles, const Executor& executor)
    : stride(ceil_div(x.width(), group)), groups_(ceil_div(x.count(), kMatrixRows) * stride) {
  const int64_t rows = x.count(), k = x.width();
  for_each_item(executor, lanes_for_elements(executor, rows * k), ceil_div(rows, kMatrixRows),
                [&](int, int64_t band) {
                  const void* lines[kMatrixRows];
                  for (int i = 0; i < kMatrixRows; ++i)
                    lines[i] = x.at(std::min(band * kMatrixRows + i, rows - 1));
                  tiles.quantize(lines, x.tensor.dtype, k, group, groups_.data() + band * stride);
                });
}

// The extra cache line keeps the rows of a tile in different sets of the L1 cache.
ExactRows::ExactRows(int64_t rows, int64_t k, int64_t chunk, const ExactTiles& tiles)
    : stride(round_up(k, 64) / 4 * tiles.words + kLanes),
      tiles_(tiles),
      k_(k),
      chunk_(std::max<int64_t>(chunk, 1)),
      chunks_(ceil_div(k, chunk_)),
      words_(checked_product(rows, stride)),
      sums_(rows * chunks_) {}

void ExactRows::set(int64_t row, const void* codes, uint8_t flip) const {
  for (int64_t index = 0; index < chunks_; ++index) {
    const Range depth = piece(k_, chunk_, index);
    sums_.data()[row * chunks_ + index] =
        tiles_.pack(static_cast<const uint8_t*>(codes) + depth.begin, flip, depth.size(),
                    round_up(depth.size(), 32), at(row, depth.begin));
  }
}

void ExactRows::multiply(Range rows, Range depth, const ExactPanels& b, int32_t* sums, bool accumulate,
                         const BlockOutput& output) const {
  const int64_t whole = tiles_.tall_product && rows.size() > tiles_.rows ? depth.size() / 64 * 64 : 0;
  if (whole > 0) {
    tiles_.tall_product({at(rows.begin, depth.begin), stride, static_cast<int>(rows.size()), b.codes,
                         b.panel_bytes, b.panels, whole, sums, kStrip, accumulate,
                         b.codes + (b.cold ? b.panels * b.panel_bytes : 0)});
    if (whole == depth.size()) return;
    return multiply(rows, {depth.begin + whole, depth.end},
                    {b.codes + whole * kLanes, b.panel_bytes, b.panels, false}, sums, true);
  }
  // One band reads the panels one by one, as a single stream. Several take turns to fetch the next strip's.
  const bool streams = b.cold && rows.size() <= tiles_.rows;
  const int at_once = streams ? 1 : b.panels;
  for (int64_t first = rows.begin, turn = 0; first < rows.end; first += tiles_.rows, ++turn) {
    const int height = static_cast<int>(std::min<int64_t>(tiles_.rows, rows.end - first));
    const int64_t ahead = streams ? 4096 : b.cold && turn < b.panels ? (b.panels + turn) * b.panel_bytes : 0;
    output.prefetch_rows({first, first + height});
    for (int panel = 0; panel < b.panels; panel += at_once) {
      const uint8_t* codes = b.codes + panel * b.panel_bytes;
      tiles_.product({at(first, depth.begin), stride, height, codes, b.panel_bytes, at_once,
                      round_up(depth.size(), 4), sums + (first - rows.begin) * kStrip + panel * kLanes,
                      kStrip, accumulate, codes + ahead});
    }
  }
}

uint32_t ExactRows::sum(int64_t row, Range depth) const {
  const uint32_t* sums = sums_.data() + row * chunks_;
  return std::accumulate(sums + depth.begin / chunk_, sums + ceil_div(depth.end, chunk_), 0u);
}

TokenRows::TokenRows(const Rows& x, int64_t chunk, const Tiles& tiles, const Executor& executor)
    : ExactRows(x.count(), x.width(), chunk, tiles.exact), scales(x.count()) {
  const int64_t rows = x.count(), k = x.width();
  const int lanes = lanes_for_elements(executor, rows * k);
  const LaneBuffer<int8_t> codes(lanes, k);
  for_each_item(executor, lanes, rows, [&](int lane, int64_t row) {
    scales.data()[row] = tiles.quantize_row(x.at(row), x.tensor.dtype, nullptr, k, codes[lane]);
    set(row, codes[lane]);
  });
}

FloatRows::FloatRows(const Rows& x, int64_t unit, const Tiles& tiles, const Executor& executor)
    : stride(round_up(x.width(), unit)), data_(static_cast<const float*>(x.tensor.data)) {
  const int64_t rows = x.count(), k = x.width();
  if (x.tensor.dtype == DType::kFloat32 && stride == k && x.listed.empty()) return;
  copy_ = Buffer<float>(rows * stride);
  data_ = copy_.data();
  for_each_item(executor, lanes_for_elements(executor, rows * k), rows, [&](int, int64_t row) {
    float* out = copy_.data() + row * stride;
    tiles.convert(x.at(row), x.tensor.dtype, out, DType::kFloat32, k);
    std::fill(out + k, out + stride, 0.0f);
  });
}

}  // namespace catlass::cpu
