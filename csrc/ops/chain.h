// What may follow a float product in the same kernel. The product's Y, which is fp32, is then never written.
#pragma once

#include <variant>

#include "ops/routing.h"

namespace catlass {

// SwiGlu, whose result is rounded to `rounding`, and then MxQuant with one level.
struct GatedQuantize {
  int64_t width;  // half of Y's
  DType rounding;
  DType element;
  uint8_t* codes;
  uint8_t* scales;
};

// FinalizeRouting with Y as its X. Its result already holds the shared rows, and zeros elsewhere.
struct Routed {
  RoutingArgs routing;
};

using Chain = std::variant<GatedQuantize, Routed>;

}  // namespace catlass
