// A linear op's weight, packed in the layout that the tiles read. That is the same on every instruction set.
#pragma once

#include "core/executor.h"
#include "cpu/block/exact_rows.h"
#include "ops/weight.h"

namespace catlass::cpu {

// The K of a paired weight is padded with zeros to a multiple of this.
constexpr int64_t kPairedDepth = 32;

// PanelFormat describes a quantized panel. A float panel is [K][16] in the weight's own type. A paired weight
// has strips in place of each four panels, as a PairProduct reads them. Columns past N hold zeros.
class Panels final : public PackedWeight {
 public:
  Panels(const WeightView& weight, Lifetime lifetime);

  int64_t bytes() const override { return ceil_div(n, kLanes) * format.panel_bytes; }
  bool quantized() const { return codes != nullptr; }
  bool rotated() const { return codes && codes->is_rotated; }
  // False for the GGUF types that are packed as one of our own formats.
  bool has_gguf_tile() const { return codes && codes->gguf; }
  const uint8_t* panel(int64_t index) const { return memory_.get() + index * format.panel_bytes; }

  Stretch stretch(Range panels) const {
    return {std::shared_ptr<const uint8_t>(memory_, panel(panels.begin)), panels.size() * format.panel_bytes};
  }

  // Rotation spreads a row's last k over its padding, so a product that ends at K must cover that too.
  Range with_padding(Range depth) const {
    return {depth.begin, rotated() && depth.end == k ? round_up(k, kRotation) : depth.end};
  }

  // For a quantized weight. `depth` counts k, and starts on a group.
  PanelRun run(Range panels, Range depth) const {
    return {panel(panels.begin), format, static_cast<int>(panels.size()), depth.begin / format.group,
            ceil_div(depth.size(), format.group)};
  }

  // For a rotated weight. `depth` is in whole blocks.
  RotatedRun rotated_run(Range panels, Range depth) const {
    const int64_t block = depth.begin / kSubBlock;
    return {.sub_scales = panel(panels.begin) + kVectorBytes,
            .codes = panel(panels.begin) + format.header_bytes + block * format.bits * kVectorBytes,
            .panel_bytes = format.panel_bytes,
            .format = format.index,
            .panels = static_cast<int>(panels.size()),
            .first_block = block,
            .blocks = depth.size() / kSubBlock};
  }

  // For 8-bit codes with one scale for each column, from `k` on.
  ExactPanels exact(Range panels, int64_t k) const {
    return ExactPanels::packed(panel(panels.begin) + format.header_bytes + k * kLanes, format.panel_bytes,
                               static_cast<int>(panels.size()));
  }
  // For a weight with one scale for each column.
  void read_scales(Range panels, const Tiles& tiles, float* out) const;

  // Decodes a row of the weight into K floats. A rotated row is rotated back.
  void read_row(int64_t row, const Tiles& tiles, float* out) const;

  const DType float_type;
  const bool paired;
  const WeightFormat* const codes;  // null for floats
  const PanelFormat format;         // only panel_bytes applies to floats

 private:
  void read_rotated_row(int64_t row, const Tiles& tiles, float* out) const;
  void read_gguf_row(int64_t row, const Tiles& tiles, float* out) const;

  std::shared_ptr<uint8_t> memory_;
};

}  // namespace catlass::cpu
