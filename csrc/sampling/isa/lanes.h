// What the instruction sets' files share.
#pragma once

#include "sampling/passes.h"

namespace catlass::sampling {

// For floats, or lane by lane for vectors of them.
template <Side kSide, class Values>
[[gnu::always_inline]] inline auto is_on_side(Values values, Values pivot) {
  if constexpr (kSide == Side::kBelow)
    return values < pivot;
  else if constexpr (kSide == Side::kAbove)
    return values > pivot;
  else
    return values >= pivot;
}

// For each choice of lanes, given as a bit for each, the numbers of the chosen lanes in order.
template <int kLanes>
struct LaneOrders {
  alignas(4 * kLanes) uint32_t lanes[1 << kLanes][kLanes] = {};

  constexpr LaneOrders() {
    for (int bits = 0; bits < 1 << kLanes; ++bits) {
      int count = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (bits >> lane & 1) lanes[bits][count++] = lane;
      }
    }
  }
};

}  // namespace catlass::sampling
