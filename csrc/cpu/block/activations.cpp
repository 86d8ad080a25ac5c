#include "cpu/block/activations.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// The k that a float product takes at a time, so that a strip's slab stays in the L2 cache.
constexpr int64_t kSlabDepth = 512;
// With few rows, decoding takes much of the time, so a slab is shallow enough for the L1 cache.
constexpr int64_t kFewRows = 64;
constexpr int64_t kShallowDepth = 128;

// The k that share an activation scale, which is the same for all quantized weights of a node. 1 without any.
int group_of(const LinearRun& run) {
  for (size_t part = 0; part < run.args.parts.size(); ++part) {
    if (run.weight(part).quantized()) return run.weight(part).format.group;
  }
  return 1;
}

bool any_has_gguf_tile(const LinearRun& run) {
  for (size_t part = 0; part < run.args.parts.size(); ++part) {
    if (run.weight(part).has_gguf_tile()) return true;
  }
  return false;
}

// As many rows of Int8Groups as stay in the L2 cache.
int64_t resident_rows(int64_t groups_in_row) {
  const int64_t row_bytes = std::max<int64_t>(groups_in_row * sizeof(Int8Group), 1);
  return std::clamp(kBlockBytes / row_bytes, kMinBlockRows, kMaxBlockRows);
}

// int8 with a scale for each group. The rows of a band are interleaved; the last band may have fewer.
class Int8Rows final : public Activations {
 public:
  explicit Int8Rows(const LinearRun& run)
      : run_(run), groups_in_row_(ceil_div(run.k(), group_of(run))), groups_(run.rows() * groups_in_row_) {
    band = run.tiles.int8_rows;
    most_rows = resident_rows(groups_in_row_);
    streams_wide_strips = true;
    const Rows x = run.args.rows();
    for_each_item(run.executor, run.lanes(), ceil_div(x.count(), band), [&](int, int64_t index) {
      const Range rows = piece(x.count(), band, index);
      Int8Group* out = groups_.data() + rows.begin * groups_in_row_;
      for (int64_t row = rows.begin; row < rows.end; ++row)
        run.tiles.quantize(x.at(row), x.tensor.dtype, x.width(), group_of(run), out++, rows.size());
    });
  }

  void multiply(const PanelProduct& p) const override {
    // Unless the weight is streamed, two panels stay in the L1 cache while the rows go by.
    for (const Range panels : Chunks{p.panels, run_.streams ? p.panels.size() : 2}) {
      const PanelRun b = p.weight.run(panels, p.depth);
      for (const Range rows : Chunks{p.rows, band}) {
        const Int8Group* a = groups_.data() + rows.begin * groups_in_row_ + b.first_group * rows.size();
        const bool is_first = rows.begin == p.rows.begin;
        const bool streams = is_first && rows.size() == 1 && !run_.tiles.reads_one_stream;
        run_.tiles.int8_product({a, static_cast<int>(rows.size()), b, p.sums_at(rows.begin, panels.begin),
                                 p.stride, /*prefetches=*/is_first, streams});
      }
    }
  }

 private:
  const LinearRun& run_;
  int64_t groups_in_row_;
  Buffer<Int8Group> groups_;
};

// The same codes for a matrix unit. The last band is filled up with copies of the last row.
class BandRows final : public Activations {
 public:
  explicit BandRows(const LinearRun& run)
      : tiles_(*run.tiles.bands),
        groups_in_row_(ceil_div(run.k(), group_of(run))),
        groups_(ceil_div(run.rows(), kMatrixRows) * groups_in_row_) {
    band = kMatrixRows;
    const Rows x = run.args.rows();
    for_each_item(run.executor, run.lanes(), ceil_div(x.count(), band), [&](int, int64_t index) {
      const void* rows[kMatrixRows];
      for (int i = 0; i < kMatrixRows; ++i) rows[i] = x.at(std::min(index * band + i, x.count() - 1));
      tiles_.quantize(rows, x.tensor.dtype, x.width(), group_of(run),
                      groups_.data() + index * groups_in_row_);
    });
  }

  void multiply(const PanelProduct& p) const override {
    const PanelRun b = p.weight.run(p.panels, p.depth);
    const BandGroup* a = groups_.data() + p.rows.begin / band * groups_in_row_ + b.first_group;
    tiles_.product({a, groups_in_row_, ceil_div(p.rows.size(), band), b, p.sums, p.stride});
  }

 private:
  const BandTiles& tiles_;
  int64_t groups_in_row_;
  Buffer<BandGroup> groups_;
};

// int8 with one scale for each row.
class TokenRows final : public Activations {
 public:
  explicit TokenRows(const LinearRun& run)
      : tiles_(run.tiles),
        codes_(run.rows(), run.k(), run.splits_k ? kActivationGroup : run.k(), run.tiles.exact),
        scales_(run.rows()) {
    band = tiles_.exact.rows;
    most_rows = resident_rows(ceil_div(run.k(), kActivationGroup));
    const Rows x = run.args.rows();
    const LaneBuffer<int8_t> codes(run.lanes(), x.width());
    for_each_item(run.executor, run.lanes(), x.count(), [&](int lane, int64_t row) {
      scales_.data()[row] = tiles_.quantize_row(x.at(row), x.tensor.dtype, nullptr, x.width(), codes[lane]);
      codes_.set(row, codes[lane]);
    });
  }

  int64_t scratch_floats(int64_t rows) const override { return rows * kStrip; }

  void multiply(const PanelProduct& p) const override {
    float scales[kStrip];
    p.weight.read_scales(p.panels, tiles_, scales);
    int32_t* sums = reinterpret_cast<int32_t*>(p.scratch);
    codes_.multiply(p.rows, p.depth, p.weight.exact(p.panels, p.depth.begin), sums, false);
    for (int64_t row = p.rows.begin; row < p.rows.end; ++row, sums += kStrip) {
      tiles_.scale_integers({p.panels.size() * kLanes, sums, codes_.sum(row, p.depth), 128, scales,
                             scales_.data()[row], p.sums_at(row, p.panels.begin), false});
    }
  }

 private:
  const Tiles& tiles_;
  ExactRows codes_;
  Buffer<float> scales_;
};

// fp32, padded with zeros to whole groups, and rotated if the weight is. The input is copied only if it is
// not like that already.
class FloatRows final : public Activations {
 public:
  FloatRows(const LinearRun& run, bool rotates)
      : tiles_(run.tiles),
        // No tile decodes rotated or GGUF codes to floats in registers, so those cannot be streamed.
        streams_(run.streams && !rotates && !any_has_gguf_tile(run)),
        stride_(round_up(run.k(), rotates ? kRotation : group_of(run))) {
    band = tiles_.dense_rows;
    cost = 4;
    const Rows x = run.args.rows();
    data_ = static_cast<const float*>(x.tensor.data);
    if (!rotates && x.tensor.dtype == DType::kFloat32 && stride_ == x.width() && x.listed.empty()) return;
    copy_ = Buffer<float>(x.count() * stride_);
    data_ = copy_.data();
    for_each_item(run.executor, run.lanes(), x.count(), [&](int, int64_t row) {
      float* out = copy_.data() + row * stride_;
      if (rotates) return tiles_.rotated.rotate(run.float_row(row, out), x.width(), out);
      tiles_.convert(x.at(row), x.tensor.dtype, out, DType::kFloat32, x.width());
      std::fill(out + x.width(), out + stride_, 0.0f);
    });
  }

  // A slab in floats, and then a rotated panel's slab in bytes.
  int64_t scratch_floats(int64_t) const override { return streams_ ? 0 : kSlabDepth * (kStrip + kLanes / 4); }

  void multiply(const PanelProduct& p) const override {
    if (streams_ && p.weight.quantized()) return multiply_decoding(p);
    const bool is_shallow = p.weight.quantized() && p.rows.size() <= kFewRows;
    const int64_t slab_depth = streams_ ? p.depth.size() : is_shallow ? kShallowDepth : kSlabDepth;
    for (const Range slab : Chunks{p.depth, slab_depth}) {
      DenseProduct product = read_slab(p, slab);
      int64_t panel = p.panels.begin;
      for (const Range rows : Chunks{p.rows, band}) {
        product.a = data_ + rows.begin * stride_ + slab.begin;
        product.rows = static_cast<int>(rows.size());
        product.c = p.sums_at(rows.begin, p.panels.begin);
        tiles_.dense_product(product);
        product.prefetch = 0;
        // Each of the first bands prefetches one panel of the next slab.
        if (is_shallow && panel < p.panels.end) {
          const int64_t bytes = p.weight.format.panel_bytes;
          prefetch(p.weight.panel(panel++) + bytes * next_k(p, slab) / p.weight.k,
                   bytes * kShallowDepth / p.weight.k);
        }
      }
    }
    if (!p.weight.rotated()) return;
    // A rotated weight's columns are scaled once, after the sum.
    float scales[kStrip];
    p.weight.read_scales(p.panels, tiles_, scales);
    for (int64_t i = 0; i < p.rows.size(); ++i) {
      for (int64_t j = 0; j < p.panels.size() * kLanes; ++j) p.sums[i * p.stride + j] *= scales[j];
    }
  }

 private:
  // The k at which the next slab starts. After the last slab, k runs on through the panels to the next strip.
  static int64_t next_k(const PanelProduct& p, Range slab) {
    return slab.end < p.depth.end ? slab.end : p.panels.size() * p.weight.k + p.depth.begin;
  }

  void multiply_decoding(const PanelProduct& p) const {
    const PanelRun b = p.weight.run(p.panels, p.depth);
    for (const Range rows : Chunks{p.rows, tiles_.decode_rows}) {
      tiles_.decode_product({data_ + rows.begin * stride_ + p.depth.begin, stride_,
                             static_cast<int>(rows.size()), b, p.sums_at(rows.begin, p.panels.begin),
                             p.stride});
    }
  }

  // A product that lacks only its rows. Its b is the packed slab itself, or a copy that is widened to fp32.
  DenseProduct read_slab(const PanelProduct& p, Range slab) const {
    const Panels& weight = p.weight;
    const int64_t depth = weight.quantized() ? round_up(slab.size(), weight.format.group) : slab.size();
    DenseProduct product = {};
    product.lda = stride_;
    product.b = p.scratch;
    product.b_type = DType::kFloat32;
    product.panel_stride = depth * kLanes;
    product.k_stride = kLanes;
    product.panels = static_cast<int>(p.panels.size());
    product.depth = depth;
    product.ldc = p.stride;
    product.accumulate = slab.begin > p.depth.begin;
    const auto packed = [&](int64_t panel) {
      return advance(weight.panel(p.panels.begin + panel), weight.float_type, slab.begin * kLanes);
    };
    if (weight.rotated()) {
      uint8_t* bytes = reinterpret_cast<uint8_t*>(p.scratch + kSlabDepth * kStrip);
      for (const Range panel : Chunks{p.panels, 1}) {
        const RotatedRun b = weight.rotated_run(panel, slab);
        if (weight.format.bits < 8) tiles_.rotated.unpack(b, /*folds=*/true, bytes);
        float* out = p.scratch + (panel.begin - p.panels.begin) * depth * kLanes;
        tiles_.rotated.widen(weight.format.bits < 8 ? bytes : b.codes, depth, out);
      }
    } else if (weight.has_gguf_tile()) {
      tiles_.gguf.widen(weight.run(p.panels, slab), p.scratch);
    } else if (weight.quantized()) {
      tiles_.widen(weight.run(p.panels, slab), p.scratch);
    } else if (streams_ || weight.float_type == DType::kFloat32) {
      product.b = packed(0);
      product.b_type = weight.float_type;
      product.panel_stride = weight.k * kLanes;
      product.prefetch = (next_k(p, slab) - slab.begin) * kLanes * size_of(weight.float_type);
    } else {
      for (int64_t panel = 0; panel < p.panels.size(); ++panel)
        tiles_.convert(packed(panel), weight.float_type, p.scratch + panel * depth * kLanes, DType::kFloat32,
                       depth * kLanes);
    }
    return product;
  }

  const Tiles& tiles_;
  bool streams_;
  int64_t stride_;
  Buffer<float> copy_;
  const float* data_;
};

using Prepare = std::shared_ptr<const Activations> (*)(const LinearRun&);

template <class Form, auto... settings>
std::shared_ptr<const Activations> prepare(const LinearRun& run) {
  return std::make_shared<Form>(run, settings...);
}

bool suits_matrix_unit(const LinearRun& run) {
  if (!run.tiles.bands || run.streams) return false;
  for (size_t part = 0; part < run.args.parts.size(); ++part) {
    const Panels& weight = run.weight(part);
    const bool has_groups = rounds_activations(run.args.compute, weight.codes) && !weight.rotated();
    if (has_groups && run.rows() < run.tiles.bands->fewest_rows[weight.format.bits / 8]) return false;
  }
  return true;
}

Prepare choose_form(const LinearRun& run, const Panels& weight) {
  const Compute compute = run.args.compute;
  if (weight.paired) return prepare_paired_rows;
  if (weight.rotated()) {
    if (compute == Compute::kFp32) return prepare<FloatRows, /*rotates=*/true>;
    const bool uses_matrix_unit = run.tiles.has_matrix_unit() && !run.streams;
    const bool folds = run.tiles.folded.product && weight.format.bits < 8 && !uses_matrix_unit;
    return folds ? prepare_folded_rows : prepare_rotated_rows;
  }
  if (!rounds_activations(compute, weight.codes)) return prepare<FloatRows, /*rotates=*/false>;
  if (weight.has_gguf_tile()) return prepare_gguf_rows;
  if (compute == Compute::kInt8Token) return prepare<TokenRows>;
  return suits_matrix_unit(run) ? prepare<BandRows> : prepare<Int8Rows>;
}

}  // namespace

const float* LinearRun::float_row(int64_t row, float* scratch) const {
  if (args.x.dtype == DType::kFloat32) return static_cast<const float*>(args.rows().at(row));
  tiles.convert(args.rows().at(row), args.x.dtype, scratch, DType::kFloat32, k());
  return scratch;
}

int LinearRun::lanes() const { return lanes_for_elements(executor, rows() * k()); }

ActivationsByPart prepare_activations(const LinearRun& run) {
  ActivationsByPart prepared;
  Prepare forms[LinearArgs::kMostParts] = {};
  for (size_t part = 0; part < run.args.parts.size(); ++part) {
    forms[part] = choose_form(run, run.weight(part));
    const size_t first_alike = std::ranges::find(forms, forms[part]) - forms;
    prepared[part] = first_alike < part ? prepared[first_alike] : forms[part](run);
  }
  return prepared;
}

}  // namespace catlass::cpu
