#include "cpu/block/rotated_rows.h"

#include <numeric>
#include <vector>

#include "cpu/block/rotated_panels.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// The k that are unpacked at a time. A strip of them stays in the L2 cache while the rows go by.
constexpr int64_t kCodeSlab = 2048, kFloatSlab = 256;

// Equal slabs, so that the last is not a sliver.
int64_t slab_for(Range depth, int64_t most) {
  return round_up(ceil_div(depth.size(), ceil_div(depth.size(), most)), kRotation);
}

}  // namespace

// The extra cache line keeps the rows of a tile in different sets of the L1 cache.
RotatedRows::RotatedRows(const LinearArgs& args, bool unpacks, const Tiles& tiles, const Executor& executor)
    : tiles_(tiles),
      unpacks_(unpacks),
      k_(args.x.shape[-1]),
      padded_k_(round_up(k_, kRotation)),
      stride_(padded_k_ | kCacheLine) {
  const Rows x = args.rows();
  const int64_t rows = x.count();
  const int lanes = lanes_for_elements(executor, rows * k_);
  if (args.compute == Compute::kFp32) {
    floats_ = Buffer<float>(checked_product(rows, stride_));
    for_each_item(executor, lanes, rows, [&](int, int64_t row) {
      tiles.rotated.rotate(static_cast<const float*>(x.at(row)), k_, floats_.data() + row * stride_);
    });
    return;
  }
  codes_ = Buffer<int8_t>(checked_product(rows, stride_));
  rows_ = Buffer<QuantizedRow>(rows);
  for (const WeightPtr& part : args.parts) {
    const Panels& weight = static_cast<const Panels&>(*part);
    const int bits = weight.format.bits;
    if (!weight.rotated()) continue;
    if (bits == 8 && !for_bytes_) for_bytes_.emplace(rows, padded_k_, padded_k_, tiles.exact);
    if (bits < 8 && !(unpacks && tiles.rotated.multiplies_ahead) && !starts_[bits].data())
      starts_[bits] = Buffer<int32_t>(rows * stride_ / 16);
  }
  const LaneBuffer<float> scratch(lanes, padded_k_);
  for_each_item(executor, lanes, rows, [&](int lane, int64_t row) {
    int8_t* codes = codes_.data() + row * stride_;
    rows_.data()[row] =
        tiles.rotated.quantize(static_cast<const float*>(x.at(row)), k_, scratch[lane], codes);
    if (for_bytes_) for_bytes_->set(row, codes);
    for (int bits = 0; bits < std::ssize(starts_); ++bits) {
      if (int32_t* starts = starts_[bits].data())
        tiles.rotated.starts(codes, padded_k_ / kSubBlock, bits, starts + row * stride_ / 16);
    }
  });
}

int64_t RotatedRows::scratch_floats(int64_t rows) const {
  const int64_t unpacked =
      unpacks_ ? std::min(kCodeSlab, padded_k_) / kSubBlock * kUnpackedBlockBytes * kStripPanels / 4 : 0;
  return rows * kStrip + (floats_.data() ? 2 * kFloatSlab * kStrip : unpacked);
}

void RotatedRows::multiply(const Panels& weight, Range rows, Range all_panels, Range depth, float* sums,
                           int64_t stride, float* scratch, const BlockOutput& output) const {
  if (depth.end == k_) depth.end = padded_k_;
  uint8_t* rest = reinterpret_cast<uint8_t*>(scratch + rows.size() * kStrip);
  // A part of the depth has sums of its own.
  std::vector<QuantizedRow> partial;
  for (int64_t row = rows.begin; codes_.data() && depth.size() < padded_k_ && row < rows.end; ++row)
    partial.push_back(
        {rows_.data()[row].scale, std::accumulate(codes_at(row, depth.begin), codes_at(row, depth.end), 0)});
  for (int64_t first = all_panels.begin; first < all_panels.end; first += kStripPanels, sums += kStrip) {
    const Range panels = all_panels.intersect({first, first + kStripPanels});
    if (floats_.data()) {
      multiply_floats(weight, rows, panels, depth, scratch, rest);
      alignas(kCacheLine) float scales[kStrip];
      for (int64_t p = 0; p < panels.size(); ++p)
        __builtin_memcpy(scales + p * kLanes, weight.panel(first + p), 4 * kLanes);
      for (int64_t i = 0; i < rows.size(); ++i) {
        for (int64_t j = 0; j < panels.size() * kLanes; ++j)
          sums[i * stride + j] = scratch[i * kStrip + j] * scales[j];
      }
      continue;
    }
    int32_t* whole = reinterpret_cast<int32_t*>(scratch);
    const bool is_raised = multiply_codes(weight, rows, panels, depth, whole, rest, output);
    tiles_.rotated.scale({whole, partial.empty() ? rows_.data() + rows.begin : partial.data(), rows.size(),
                          is_raised ? 128u : 0, weight.panel(first), weight.format.panel_bytes, panels.size(),
                          sums, stride});
  }
}

bool RotatedRows::multiply_codes(const Panels& weight, Range rows, Range panels, Range depth, int32_t* out,
                                 uint8_t* scratch, const BlockOutput& output) const {
  const int bits = weight.format.bits;
  if (bits == 8) {
    for_bytes_->multiply(rows, depth, weight.exact(panels, depth.begin), out, false, output);
    return true;
  }
  const bool ahead = unpacks_ && tiles_.rotated.multiplies_ahead;
  const int64_t slab = unpacks_ ? slab_for(depth, kCodeSlab) : depth.size();
  // While a slab is multiplied, its share of the next strip comes from memory.
  const int64_t strip_bytes = panels.size() * weight.format.panel_bytes,
                share = strip_bytes / ceil_div(depth.size(), slab);
  const uint8_t* later = weight.panel(panels.begin) + strip_bytes;
  for (int64_t k = depth.begin; k < depth.end; k += slab, later += share) {
    const Range own = depth.intersect({k, k + slab});
    RotatedRun run = rotated_run(weight, panels, own);
    if (unpacks_) {
      tiles_.rotated.unpack(run, ahead, scratch);
      run.codes = scratch;
      run.panel_bytes = run.blocks * (ahead ? kSubBlock * kLanes : kUnpackedBlockBytes);
    }
    if (ahead) {
      multiply_bytes(rows, own,
                     {nullptr, stride_ / 4, 0, scratch, run.panel_bytes, run.panels, own.size(), out, kStrip,
                      k > depth.begin, later},
                     share, own.end == depth.end ? output : BlockOutput{});
    } else {
      multiply_blocks(rows, own,
                      {nullptr, stride_, nullptr, 0, run, unpacks_, out, k > depth.begin, false, later},
                      unpacks_ ? share : 0);
    }
  }
  return ahead;
}

void RotatedRows::multiply_bytes(Range rows, Range depth, ExactProduct product, int64_t later_bytes,
                                 const BlockOutput& output) const {
  const ExactTiles& exact = tiles_.exact;
  const bool is_tall = exact.tall_product && rows.size() > exact.rows && depth.size() % 64 == 0;
  const int64_t height = is_tall ? rows.size() : exact.rows;
  const uint8_t* end = product.later + later_bytes;
  for (int64_t row = rows.begin; row < rows.end; row += height, product.c += height * kStrip) {
    product.a = reinterpret_cast<const int32_t*>(codes_at(row, depth.begin));
    product.rows = static_cast<int>(std::min(height, rows.end - row));
    if (!is_tall) output.prefetch_rows({row, row + product.rows});
    (is_tall ? exact.tall_product : exact.product)(product);
    // The tile prefetches as many bytes as one panel has.
    product.later += product.panel_bytes;
    if (product.later >= end || !later_bytes) product.later = product.codes, later_bytes = 0;
  }
}

void RotatedRows::multiply_blocks(Range rows, Range depth, RotatedProduct product,
                                  int64_t later_bytes) const {
  const RotatedRun strip = product.b;
  const uint8_t *later = product.later, *end = later + later_bytes;
  int32_t* out = product.c;
  // A few panels stay in the L1 cache while the rows go by.
  const int at_once = !unpacks_ ? strip.panels : tiles_.rotated.panels;
  for (int panel = 0; panel < strip.panels; panel += at_once) {
    product.b.subs = strip.subs + (unpacks_ ? 0 : panel * strip.panel_bytes);
    product.b.codes = strip.codes + panel * strip.panel_bytes;
    product.b.panels = std::min(at_once, strip.panels - panel);
    for (int64_t row = rows.begin; row < rows.end;
         row += tiles_.int8_rows, later += strip.blocks * kCacheLine) {
      product.a = codes_at(row, depth.begin);
      product.starts = starts_[strip.bits].data() + (row * stride_ + depth.begin) / 16;
      product.rows = static_cast<int>(std::min<int64_t>(tiles_.int8_rows, rows.end - row));
      product.c = out + (row - rows.begin) * kStrip + panel * kLanes;
      product.streams = !unpacks_ && row == rows.begin && product.rows == 1 && !tiles_.unaided_rows;
      product.later = later < end ? later : nullptr;
      tiles_.rotated.product(product);
    }
  }
}

void RotatedRows::multiply_floats(const Panels& weight, Range rows, Range panels, Range depth, float* out,
                                  uint8_t* scratch) const {
  float* levels = reinterpret_cast<float*>(scratch + kFloatSlab * kStrip);
  for (int64_t k = depth.begin; k < depth.end; k += kFloatSlab) {
    const Range own = depth.intersect({k, k + kFloatSlab});
    const RotatedRun run = rotated_run(weight, panels, own);
    if (run.bits < 8) tiles_.rotated.unpack(run, true, scratch);
    for (int64_t p = 0; p < run.panels; ++p) {
      const uint8_t* bytes =
          run.bits < 8 ? scratch + p * own.size() * kLanes : run.codes + p * run.panel_bytes;
      tiles_.rotated.widen(bytes, own.size(), levels + p * own.size() * kLanes);
    }
    for (int64_t row = rows.begin; row < rows.end; row += tiles_.dense_rows) {
      tiles_.dense_product({.a = floats_.data() + row * stride_ + k,
                            .lda = stride_,
                            .rows = static_cast<int>(std::min<int64_t>(tiles_.dense_rows, rows.end - row)),
                            .b = levels,
                            .b_type = DType::kFloat32,
                            .panel_stride = own.size() * kLanes,
                            .k_stride = kLanes,
                            .panels = run.panels,
                            .depth = own.size(),
                            .c = out + (row - rows.begin) * kStrip,
                            .ldc = kStrip,
                            .accumulate = k > depth.begin,
                            .prefetch = 0});
    }
  }
}

}  // namespace catlass::cpu
