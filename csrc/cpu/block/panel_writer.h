// Turns a weight in any stored layout into panels, one at a time.
#pragma once

#include "cpu/tile/tiles.h"
#include "ops/weight.h"

namespace catlass::cpu {

class PanelWriter {
 public:
  // Picks the smallest header that loses nothing.
  explicit PanelWriter(const WeightView& weight);

  // Fills format.panel_bytes bytes.
  void write(int64_t panel, uint8_t* out) const;

  const WeightView weight;
  const PanelFormat format;

 private:
  void write_floats(int64_t first_row, int rows, uint8_t* out) const;
  void write_header(int64_t first_row, int rows, int64_t block, uint8_t* out) const;
  void write_codes(int64_t first_row, int rows, int64_t k, uint8_t* out) const;
};

}  // namespace catlass::cpu
