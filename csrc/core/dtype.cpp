#include "core/dtype.h"

#include <ostream>

namespace catlass {
namespace {

struct TypeFacts {
  const char* name;
  int bits;
};

TypeFacts facts(DType type) {
  switch (type) {
    case DType::kFloat32:
      return {"float32", 32};
    case DType::kFloat16:
      return {"float16", 16};
    case DType::kBfloat16:
      return {"bfloat16", 16};
    case DType::kFloat64:
      return {"float64", 64};
    case DType::kUint8:
      return {"uint8", 8};
    case DType::kInt8:
      return {"int8", 8};
    case DType::kUint4:
      return {"uint4", 4};
    case DType::kInt4:
      return {"int4", 4};
    case DType::kInt32:
      return {"int32", 32};
    case DType::kInt64:
      return {"int64", 64};
    case DType::kUint64:
      return {"uint64", 64};
    case DType::kFloat8E4M3:
      return {"float8_e4m3fn", 8};
    case DType::kFloat8E5M2:
      return {"float8_e5m2", 8};
    case DType::kFloat4E2M1:
      return {"float4_e2m1fn", 4};
    case DType::kBool:
      return {"bool", 8};
    default:
      return {nullptr, 0};
  }
}

}  // namespace

int bits_of(DType type) { return facts(type).bits; }

bool is_float(DType type) {
  return type == DType::kFloat32 || type == DType::kFloat16 || type == DType::kBfloat16;
}

std::ostream& operator<<(std::ostream& out, DType type) {
  if (const char* name = facts(type).name) return out << name;
  return out << "ONNX type " << static_cast<int>(type);
}

}  // namespace catlass
