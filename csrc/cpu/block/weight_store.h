// The one store of packed weights, whatever their format and layout.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "ops/weight.h"

namespace catlass::cpu {

// A packed weight is `count` pieces of equal size, such as panels or strips.
struct Pieces {
  int64_t count;
  int64_t bytes;  // of each
  // Must write every byte of the piece, and the same bytes each time.
  std::function<void(int64_t index, uint8_t* out)> write;
};

// Memory that holds the pieces end to end, and must not be changed. Constants with equal bytes share their
// memory, whichever node, kernel or session asks. That is how a tied embedding and output layer, the kernels
// that a tuning file chooses for one node, or several sessions of one model hold a weight once.
std::shared_ptr<uint8_t> store_weight(const Pieces& pieces, Lifetime lifetime);

}  // namespace catlass::cpu
