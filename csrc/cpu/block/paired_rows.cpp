// Activations that are rounded to bf16, and their products with paired weights.
#include "cpu/block/activations.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

class PairedRows final : public Activations {
 public:
  explicit PairedRows(const LinearRun& run)
      : tiles_(*run.tiles.pairs),
        // An odd number of cache lines keeps a tile's rows in different sets of the L1 cache.
        stride_(round_up(run.k(), kPairedDepth) / 2 | kLanes),
        pairs_(checked_product(run.rows(), stride_)) {
    band = run.tiles.dense_rows;
    needs_whole_strips = true;
    cost = 2;
    const Rows x = run.args.rows();
    for_each_item(run.executor, run.lanes(), x.count(), [&](int, int64_t row) {
      uint32_t* out = pairs_.data() + row * stride_;
      std::fill(out + x.width() / 2, out + stride_, 0);
      run.tiles.convert(x.at(row), x.tensor.dtype, out, DType::kBfloat16, x.width());
    });
  }

  void multiply(const PanelProduct& p) const override {
    std::fill_n(p.sums, p.rows.size() * kStrip, 0.0f);
    const auto* strip = reinterpret_cast<const uint32_t*>(p.weight.panel(p.panels.begin));
    for (const Range slab : Chunks{p.depth, tiles_.depth}) {
      tiles_.product({pairs_.data() + p.rows.begin * stride_ + slab.begin / 2, stride_,
                      static_cast<int>(p.rows.size()), strip + slab.begin / 2 * kStrip,
                      ceil_div(slab.size(), 2), p.sums});
    }
  }

 private:
  const PairTiles& tiles_;
  const int64_t stride_;
  const Buffer<uint32_t> pairs_;
};

}  // namespace

std::shared_ptr<const Activations> prepare_paired_rows(const LinearRun& run) {
  return std::make_shared<PairedRows>(run);
}

}  // namespace catlass::cpu
