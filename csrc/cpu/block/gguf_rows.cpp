// Int8 activations with a scale for each 32, and their products with the block types of GGUF.
#include "cpu/block/activations.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// The k that are unpacked at a time. A tile's panels of them stay in the L1 cache while the rows go by.
constexpr int64_t kSlabDepth = 512;

// The rows of a band are interleaved; the last band may have fewer.
class GgufRows final : public Activations {
 public:
  explicit GgufRows(const LinearRun& run) : tiles_(run.tiles.gguf), groups_in_row_(run.k() / kSubBlock) {
    // Bands of about equal height leave no sliver.
    band = ceil_div(run.rows(), ceil_div(run.rows(), run.tiles.int8_rows));
    streams_wide_strips = true;
    for (size_t part = 0; part < run.args.parts.size(); ++part) {
      const Panels& weight = run.weight(part);
      if (weight.has_gguf_tile() && !rounded_for(weight))
        rounded_[types_++] = {weight.format.index, Buffer<GgufGroup>(run.rows() * groups_in_row_)};
    }
    const Rows x = run.args.rows();
    for_each_item(run.executor, run.lanes(), ceil_div(x.count(), band), [&](int, int64_t index) {
      const Range rows = piece(x.count(), band, index);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (const Rounded& rounded : std::span(rounded_, types_)) {
          GgufGroup* out = rounded.groups.data() + rows.begin * groups_in_row_ + (row - rows.begin);
          tiles_.quantize(static_cast<const float*>(x.at(row)), groups_in_row_, rounded.type, out,
                          rows.size());
        }
      }
    });
  }

  int64_t scratch_floats(int64_t rows) const override {
    return rows > tiles_.packed_rows ? tiles_.panels * kSlabDepth / kSubBlock * kMostUnpackedGgufBytes / 4
                                     : 0;
  }

  void multiply(const PanelProduct& p) const override {
    if (p.rows.size() <= tiles_.packed_rows) return tiles_.product(product_of(p, p.rows, p.panels, p.depth));
    for (const Range panels : Chunks{p.panels, tiles_.panels}) multiply_unpacked(p, panels);
  }

 private:
  struct Rounded {
    int type;
    Buffer<GgufGroup> groups;
  };

  const GgufGroup* rounded_for(const Panels& weight) const {
    for (const Rounded& rounded : std::span(rounded_, types_)) {
      if (rounded.type == weight.format.index) return rounded.groups.data();
    }
    return nullptr;
  }

  GgufProduct product_of(const PanelProduct& p, Range rows, Range panels, Range depth) const {
    GgufProduct product = {};
    product.b = p.weight.run(panels, depth);
    product.a = rounded_for(p.weight) + rows.begin * groups_in_row_ + product.b.first_group * rows.size();
    product.rows = static_cast<int>(rows.size());
    product.c = p.sums_at(rows.begin, panels.begin);
    product.ldc = p.stride;
    product.accumulate = depth.begin > p.depth.begin;
    return product;
  }

  // Unpacks each slab once for all bands, which share out the prefetching of the next panels.
  void multiply_unpacked(const PanelProduct& p, Range panels) const {
    uint8_t* unpacked = reinterpret_cast<uint8_t*>(p.scratch);
    const int64_t steps = ceil_div(p.rows.size(), band) * p.weight.k / 4;
    const int64_t pace = ceil_div(p.weight.format.panel_bytes, steps);
    const uint8_t* prefetch = p.weight.panel(panels.end);
    for (const Range slab : Chunks{p.depth, kSlabDepth}) {
      tiles_.unpack(p.weight.run(panels, slab), unpacked);
      for (const Range rows : Chunks{p.rows, band}) {
        if (slab.end == p.depth.end && panels.end == p.panels.end) p.output.prefetch_rows(rows);
        GgufProduct product = product_of(p, rows, panels, slab);
        product.unpacked = unpacked;
        product.prefetch = prefetch;
        product.pace = pace;
        tiles_.product(product);
        prefetch += panels.size() * slab.size() / 4 * pace;
      }
    }
  }

  const GgufTiles& tiles_;
  const int64_t groups_in_row_;
  // Types differ in the sums that they need, so the activations are rounded once for each.
  Rounded rounded_[LinearArgs::kMostParts] = {};
  size_t types_ = 0;
};

}  // namespace

std::shared_ptr<const Activations> prepare_gguf_rows(const LinearRun& run) {
  return std::make_shared<GgufRows>(run);
}

}  // namespace catlass::cpu
