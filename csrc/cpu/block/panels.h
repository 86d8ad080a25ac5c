// Weights in the layout that the tiles read, which is the same on every instruction set.
#pragma once

#include "core/range.h"
#include "cpu/block/activations.h"
#include "ops/weight.h"

namespace catlass::cpu {

// Quantized panels are described by PanelFormat. A float panel is [K][16] in the weight's own type.
// Columns past N hold zeros.
class Panels final : public PackedWeight {
 public:
  Panels(const WeightView& weight, const PanelFormat& format, std::shared_ptr<uint8_t> memory)
      : PackedWeight(weight.n, weight.k),
        float_type(weight.values.float_type),
        codes(weight.format),
        format(format),
        memory_(memory) {}

  int64_t bytes() const override { return count() * format.panel_bytes; }
  int64_t count() const { return ceil_div(n, kLanes); }
  bool quantized() const { return codes != nullptr; }
  bool integers() const { return codes && codes->is_integer(); }
  bool rotated() const { return codes && codes->is_rotated; }
  const uint8_t* panel(int64_t index) const { return memory_.get() + index * format.panel_bytes; }

  Stretch stretch(Range panels) const {
    return {std::shared_ptr<const uint8_t>(memory_, panel(panels.begin)), panels.size() * format.panel_bytes};
  }

  // For a quantized weight. `depth` counts k and starts on a group.
  PanelRun run(Range panels, Range depth) const {
    return {panel(panels.begin), format, static_cast<int>(panels.size()), depth.begin / format.group,
            ceil_div(depth.size(), format.group)};
  }

  // For 8-bit codes in one block, from `k` on.
  ExactPanels exact(Range panels, int64_t k) const {
    return {panel(panels.begin) + format.header_bytes + k * kLanes, format.panel_bytes,
            static_cast<int>(panels.size()), true};
  }

  // Decodes row `row` of the weight into K floats. Not for a rotated weight.
  void read_row(int64_t row, float* out) const;

  const DType float_type;
  const WeightFormat* const codes;  // null for floats
  const PanelFormat format;         // only panel_bytes applies to floats

 private:
  std::shared_ptr<uint8_t> memory_;
};

WeightPtr pack_panels(const WeightView& weight, Lifetime lifetime);

}  // namespace catlass::cpu
