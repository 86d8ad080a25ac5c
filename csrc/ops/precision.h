// The values of the option `weights`.
#pragma once

namespace catlass {

// What a constant float weight is rounded to as a session opens. Its activations are then rounded too: to
// bf16 for a weight of bf16, and to int8 for one of int8 or int4.
enum class Precision { kStored, kBf16, kInt8, kInt4 };
constexpr const char* kPrecisionNames[] = {"stored", "bf16", "int8", "int4"};

constexpr const char* name_of(Precision precision) { return kPrecisionNames[static_cast<int>(precision)]; }

}  // namespace catlass
