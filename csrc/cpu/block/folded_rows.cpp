// Rotated int8 activations for the tile that folds a weight's sub-scales in registers.
#include <numeric>

#include "cpu/block/activations.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// How many bytes ahead of its reads a single band prefetches.
constexpr int64_t kLead = 6144;

// Each row has one scale. The rows of a band are interleaved: codes[band][k / 64][row][64].
class FoldedRows final : public Activations {
 public:
  explicit FoldedRows(const LinearRun& run)
      : tiles_(run.tiles.folded),
        padded_k_(round_up(run.k(), kRotation)),
        has_one_band_(run.rows() <= tiles_.rows),
        quantized_(run.rows()) {
    band = ceil_div(run.rows(), ceil_div(run.rows(), tiles_.rows));
    streams_wide_strips = true;
    goes_band_by_band = true;
    // So narrow a strip stays in or near the L1 cache once it is folded.
    strip_width = 2 * kLanes;
    codes_ = Buffer<int8_t>(checked_product(round_up(run.rows(), band), padded_k_));
    const int lanes = run.lanes();
    const LaneBuffer<float> scratch(lanes, padded_k_);
    // Taking an item waits for the stores of the one before it, so many rows are dealt in bands.
    const int64_t rows_in_item = run.streams ? 1 : band;
    for_each_item(run.executor, lanes, ceil_div(run.rows(), rows_in_item), [&](int lane, int64_t item) {
      const Range rows = piece(run.rows(), rows_in_item, item);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* x = run.float_row(row, scratch[lane]);
        quantized_.data()[row] =
            run.tiles.rotated.quantize(x, run.k(), scratch[lane], codes_at(row, 0), band * kRotation);
      }
    });
  }

  // A strip's folded weights, which a block's first band leaves for the others.
  int64_t scratch_floats(int64_t) const override { return has_one_band_ ? 0 : padded_k_ * strip_width / 4; }

  void multiply(const PanelProduct& p) const override {
    const std::vector<QuantizedRow> partial = over_part_of_k(p);
    const QuantizedRow* quantized = partial.empty() ? quantized_.data() + p.rows.begin : partial.data();
    const int64_t panel_bytes = p.weight.format.panel_bytes;
    const bool keeps = p.block_rows.size() > band;
    // Several bands share out the prefetching of the next strip.
    const int64_t share = ceil_div(p.panels.size() * panel_bytes, ceil_div(p.block_rows.size(), band));
    const int64_t lead = keeps ? p.panels.size() * panel_bytes
                               : (tiles_.panels(static_cast<int>(p.rows.size())) - 1) * panel_bytes + kLead;
    const RotatedRun b = p.weight.rotated_run(p.panels, p.depth);
    for (const Range rows : Chunks{p.rows, band}) {
      p.output.prefetch_rows(rows);
      tiles_.product({.a = codes_.data() + rows.begin * padded_k_,
                      .group_stride = band * kRotation,
                      .quantized = quantized + (rows.begin - p.rows.begin),
                      .rows = static_cast<int>(rows.size()),
                      .b = b,
                      .scales = p.weight.panel(p.panels.begin),
                      .folded = keeps ? reinterpret_cast<uint8_t*>(p.scratch) : nullptr,
                      .is_folded = rows.begin > p.block_rows.begin,
                      .c = p.sums_at(rows.begin, p.panels.begin),
                      .ldc = p.stride,
                      .prefetch = p.weight.panel(p.panels.begin) + lead +
                                  (rows.begin - p.block_rows.begin) / band * share,
                      .pace = ceil_div(share, p.panels.size() * padded_k_ / 4)});
    }
  }

 private:
  int8_t* codes_at(int64_t row, int64_t k) const {
    return codes_.data() + row / band * band * padded_k_ + (k / kRotation * band + row % band) * kRotation +
           k % kRotation;
  }

  // A part of K needs the sums of only its own codes. Empty for the whole of K.
  std::vector<QuantizedRow> over_part_of_k(const PanelProduct& p) const {
    std::vector<QuantizedRow> partial;
    for (int64_t row = p.rows.begin; p.depth.size() < padded_k_ && row < p.rows.end; ++row) {
      int32_t sum = 0;
      for (int64_t k = p.depth.begin; k < p.depth.end; k += kSubBlock)
        sum = std::accumulate(codes_at(row, k), codes_at(row, k) + kSubBlock, sum);
      partial.push_back({quantized_.data()[row].scale, sum});
    }
    return partial;
  }

  const FoldedTiles& tiles_;
  const int64_t padded_k_;
  const bool has_one_band_;
  Buffer<int8_t> codes_;
  Buffer<QuantizedRow> quantized_;
};

}  // namespace

std::shared_ptr<const Activations> prepare_folded_rows(const LinearRun& run) {
  return std::make_shared<FoldedRows>(run);
}

}  // namespace catlass::cpu
