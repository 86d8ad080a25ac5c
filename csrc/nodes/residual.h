// The Add of a residual that has become part of a fused group.
#pragma once

#include <functional>

#include "nodes/node.h"

namespace catlass {

// Writes output 0 as a result of this shape plus the residual, if there is one. compute(y, addend) writes the
// result plus the addend to y. An Add may broadcast, and the addend is then left out and added afterwards.
void add_to_residual(const Call& call, const Shape& shape, const Tensor& residual,
                     const std::function<void(void* y, const Tensor& addend)>& compute);

}  // namespace catlass
