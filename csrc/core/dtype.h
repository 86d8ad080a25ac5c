// Element types, numbered as in ONNX.
#pragma once

#include <cstddef>
#include <iosfwd>

namespace catlass {

enum class DType : int {
  kNone = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint64 = 13,
  kBfloat16 = 16,
  kFloat8E4M3 = 17,
  kFloat8E5M2 = 19,
  kUint4 = 21,
  kInt4 = 22,
  kFloat4E2M1 = 23,
};

// Zero for a type that no kernel handles.
int bits_of(DType type);
inline size_t size_of(DType type) {
  return type == DType::kFloat32 ? 4 : type == DType::kFloat16 ? 2 : bits_of(type) / 8;
}
bool is_float(DType type);
std::ostream& operator<<(std::ostream& out, DType type);

}  // namespace catlass
