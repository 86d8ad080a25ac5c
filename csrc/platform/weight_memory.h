// Memory for packed weights.
#pragma once

#include <cstdint>
#include <memory>

#include "ops/weight.h"

namespace catlass::cpu {

// Aligned to a cache line. Constants lie end to end on huge pages, since decoding streams through all of them
// for every token and most are smaller than one huge page.
std::shared_ptr<uint8_t> allocate_weight(int64_t bytes, Lifetime lifetime);

}  // namespace catlass::cpu
