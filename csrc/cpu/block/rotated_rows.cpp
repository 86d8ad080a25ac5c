// Activations that are rotated and rounded to int8, and their products with rotated weights.
#include <numeric>
#include <optional>

#include "cpu/block/activations.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// The k that are unpacked at a time. A strip of them stays in the L2 cache while the rows go by.
constexpr int64_t kSlabDepth = 2048;

// Each row has one scale. Unless the run streams, a weight is unpacked once for all rows of a block.
class RotatedRows final : public Activations {
 public:
  explicit RotatedRows(const LinearRun& run)
      : tiles_(run.tiles),
        padded_k_(round_up(run.k(), kRotation)),
        // An odd number of cache lines keeps a tile's rows in different sets of the L1 cache.
        stride_(padded_k_ | kCacheLine),
        unpacks_(!run.streams),
        folds_(unpacks_ && tiles_.rotated.folds_sub_scales),
        codes_(checked_product(run.rows(), stride_)),
        rows_(run.rows()) {
    band = tiles_.int8_rows;
    streams_wide_strips = true;
    goes_band_by_band = !tiles_.has_matrix_unit();
    for (size_t part = 0; part < run.args.parts.size(); ++part) {
      if (!run.weight(part).rotated()) continue;
      const int bits = run.weight(part).format.bits;
      if (bits == 8 && tiles_.exact.words > 1 && !widened_)
        widened_.emplace(run.rows(), padded_k_, padded_k_, tiles_.exact);
      goes_band_by_band &= bits == 8;
      if (bits < 8 && !folds_ && !tiles_.folded.product && !starts_[bits].data())
        starts_[bits] = Buffer<int32_t>(run.rows() * stride_ / 16);
    }
    const LaneBuffer<float> scratch(run.lanes(), padded_k_);
    for_each_item(run.executor, run.lanes(), run.rows(), [&](int lane, int64_t row) {
      const float* x = run.float_row(row, scratch[lane]);
      int8_t* codes = codes_at(row, 0);
      rows_.data()[row] = tiles_.rotated.quantize(x, run.k(), scratch[lane], codes, kRotation);
      if (widened_) widened_->set(row, codes);
      for (int bits = 0; bits < std::ssize(starts_); ++bits) {
        if (starts_[bits].data())
          tiles_.rotated.starts(codes, padded_k_ / kSubBlock, bits, starts_at(bits, row, 0));
      }
    });
  }

  // One strip's integer sums, and then its unpacked slab.
  int64_t scratch_floats(int64_t rows) const override {
    const int64_t blocks = unpacks_ ? std::min(kSlabDepth, padded_k_) / kSubBlock : 0;
    return rows * kStrip + blocks * kUnpackedBlockBytes * kStripPanels / 4;
  }

  void multiply(const PanelProduct& p) const override {
    // A part of K needs the sums of only its own codes.
    std::vector<QuantizedRow> partial;
    for (int64_t row = p.rows.begin; p.depth.size() < padded_k_ && row < p.rows.end; ++row) {
      const int32_t sum = std::accumulate(codes_at(row, p.depth.begin), codes_at(row, p.depth.end), 0);
      partial.push_back({rows_.data()[row].scale, sum});
    }
    const bool has_bytes = p.weight.format.bits == 8;
    int32_t* sums = reinterpret_cast<int32_t*>(p.scratch);
    for (const Range panels : Chunks{p.panels, kStripPanels}) {
      if (has_bytes) {
        ExactPanels b = p.weight.exact(panels, p.depth.begin);
        b.bands_before = (p.rows.begin - p.block_rows.begin) / tiles_.exact.rows;
        b.bands_after = ceil_div(p.block_rows.end - p.rows.end, tiles_.exact.rows);
        exact_rows().multiply(p.rows, p.depth, b, sums, false, p.output);
      } else {
        multiply_slabs(p, panels, sums);
      }
      tiles_.rotated.scale({sums, partial.empty() ? rows_.data() + p.rows.begin : partial.data(),
                            p.rows.size(), has_bytes || folds_ ? 128u : 0, p.weight.panel(panels.begin),
                            p.weight.format.panel_bytes, panels.size(), p.sums_at(p.rows.begin, panels.begin),
                            p.stride});
    }
  }

 private:
  int8_t* codes_at(int64_t row, int64_t k) const { return codes_.data() + row * stride_ + k; }
  // An exact tile that takes a byte for each activation reads the codes where they are.
  ExactRowsView exact_rows() const {
    if (widened_) return *widened_;
    return {tiles_.exact, reinterpret_cast<int32_t*>(codes_.data()), stride_ / 4};
  }
  int32_t* starts_at(int bits, int64_t row, int64_t k) const {
    return starts_[bits].data() + (row * stride_ + k) / 16;
  }

  // Multiplies one strip of 2 to 6 bits into sums[row][kStrip].
  void multiply_slabs(const PanelProduct& p, Range panels, int32_t* sums) const {
    if (!unpacks_) return multiply_blocks(p, p.weight.rotated_run(panels, p.depth), sums, false, {});
    uint8_t* unpacked = reinterpret_cast<uint8_t*>(sums + p.rows.size() * kStrip);
    // The slabs are equal, so that the last is not a sliver. Each prefetches its share of the next strip.
    const int64_t slabs = ceil_div(p.depth.size(), kSlabDepth);
    const int64_t share = panels.size() * p.weight.format.panel_bytes / slabs;
    const uint8_t* next_strip = p.weight.panel(panels.end);
    for (const Range slab : Chunks{p.depth, round_up(ceil_div(p.depth.size(), slabs), kRotation)}) {
      const std::span<const uint8_t> prefetch(next_strip, share);
      next_strip += share;
      RotatedRun b = p.weight.rotated_run(panels, slab);
      tiles_.rotated.unpack(b, folds_, unpacked);
      const bool accumulate = slab.begin > p.depth.begin;
      if (folds_) {
        exact_rows().multiply(p.rows, slab, {unpacked, slab.size() * kLanes, b.panels, prefetch}, sums,
                              accumulate, slab.end == p.depth.end ? p.output : BlockOutput{});
      } else {
        b.codes = unpacked;
        b.panel_bytes = b.blocks * kUnpackedBlockBytes;
        multiply_blocks(p, b, sums, accumulate, prefetch);
      }
    }
  }

  // Runs the tile that applies a sub-scale to each block's sum.
  void multiply_blocks(const PanelProduct& p, const RotatedRun& strip, int32_t* sums, bool accumulate,
                       std::span<const uint8_t> prefetch) const {
    const int64_t k = strip.first_block * kSubBlock;
    int64_t prefetched = 0;
    // A few unpacked panels stay in the L1 cache while the rows go by.
    for (const Range panels : Chunks{{0, strip.panels}, unpacks_ ? tiles_.rotated.panels : strip.panels}) {
      RotatedRun b = strip;
      b.codes += panels.begin * strip.panel_bytes;
      b.panels = static_cast<int>(panels.size());
      for (const Range rows : Chunks{p.rows, band}) {
        tiles_.rotated.product(
            {.a = codes_at(rows.begin, k),
             .lda = stride_,
             .starts = starts_at(p.weight.format.bits, rows.begin, k),
             .rows = static_cast<int>(rows.size()),
             .b = b,
             .is_unpacked = unpacks_,
             .c = sums + (rows.begin - p.rows.begin) * kStrip + panels.begin * kLanes,
             .accumulate = accumulate,
             .streams = !unpacks_ && p.rows.size() == 1 && !tiles_.reads_one_stream,
             .prefetch = prefetched < std::ssize(prefetch) ? &prefetch[prefetched] : nullptr});
        prefetched += strip.blocks * kCacheLine;
      }
    }
  }

  const Tiles& tiles_;
  const int64_t padded_k_;
  const int64_t stride_;
  const bool unpacks_;
  const bool folds_;  // unpacking multiplies each level by its sub-scale
  Buffer<int8_t> codes_;
  Buffer<QuantizedRow> rows_;
  std::array<Buffer<int32_t>, 8> starts_;  // by the bits of the weights that need them
  std::optional<ExactRows> widened_;       // the codes again, if an exact tile needs them wider
};

}  // namespace

std::shared_ptr<const Activations> prepare_rotated_rows(const LinearRun& run) {
  return std::make_shared<RotatedRows>(run);
}

}  // namespace catlass::cpu
