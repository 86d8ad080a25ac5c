#pragma once

namespace catlass {

// kGelu is the tanh approximation.
enum class Activation : int { kNone, kRelu, kSilu, kGelu };

}  // namespace catlass
