#include "cpu/block/panels.h"

#include "core/scalar.h"
#include "cpu/block/panel_writer.h"
#include "cpu/block/weight_store.h"

namespace catlass::cpu {

WeightPtr pack_panels(const WeightView& weight, Lifetime lifetime) {
  const PanelWriter writer(weight);
  const Pieces panels = {ceil_div(weight.n, kLanes), writer.format.panel_bytes,
                         [&](int64_t panel, uint8_t* out) { writer.write(panel, out); }};
  return std::make_shared<const Panels>(weight, writer.format, store_weight(panels, lifetime));
}

void Panels::read_row(int64_t row, float* out) const {
  const uint8_t* header = panel(row / kLanes);
  const int lane = row % kLanes;
  if (!quantized()) {
    for (int64_t i = 0; i < k; ++i) out[i] = read_float(header, float_type, i * kLanes + lane);
    return;
  }
  const auto level = codes->level;
  const int64_t block_size = format.groups_in_block * format.group;
  for (int64_t first = 0; first < k; first += block_size) {
    if (first > 0) header += format.header_bytes + block_size * kLanes * format.bits / 8;
    const float scale = read_float(header, format.header_type, lane);
    const float shift = format.shifted ? read_float(header, format.header_type, kLanes + lane) : 0.0f;
    const float offset = shift - static_cast<float>(1 << (format.bits - 1));
    const uint8_t* vectors = header + format.header_bytes;
    for (int64_t k_in_block = 0, count = std::min(block_size, k - first); k_in_block < count;
         k_in_block += 16) {
      uint8_t run[16];
      codes->layout->read(vectors + k_in_block * kLanes * format.bits / 8, lane, run);
      float* to = out + first + k_in_block;
      for (int64_t i = 0, end = std::min<int64_t>(16, count - k_in_block); i < end; ++i)
        to[i] = (level ? level(run[i]) : static_cast<float>(run[i]) + offset) * scale;
    }
  }
}

}  // namespace catlass::cpu
