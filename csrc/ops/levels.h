// The values that a quantized tensor can hold.
#pragma once

namespace catlass {

// step * i, for each whole number i from `lowest` to `highest`.
struct Levels {
  float step;
  float lowest;
  float highest;
};

}  // namespace catlass
