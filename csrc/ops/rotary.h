// The rotary embedding on its own.
#pragma once

#include "ops/attention.h"

namespace catlass {

// Turns the first `pairs` pairs of each head, as Rotary describes them, and copies the rest.
struct RotaryArgs {
  Shape shape;  // [batch, heads, tokens, size]
  Heads x, y;
  Heads cos, sin;
  int64_t pairs = 0;
  bool interleaved = false;
  bool has_whole_tables = false;  // they have a value for each element of a pair, not one for both
};

using RotaryKernel = Kernel<RotaryArgs>;

}  // namespace catlass
