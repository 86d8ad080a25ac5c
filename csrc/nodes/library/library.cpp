#include "nodes/library/library.h"

#include "core/scalar.h"

namespace catlass {
namespace {

// A uint64 holds a float's bits, of which the lowest 13 do not count.
float read_scale(const Tensor& from, int64_t index) {
  if (from.dtype != DType::kUint64) return read_float(from.data, from.dtype, index);
  const uint64_t bits = static_cast<const uint64_t*>(from.data)[index];
  return std::bit_cast<float>(static_cast<uint32_t>(bits) & ~0x1fffu);
}

}  // namespace

DType read_out_type(const Node& node, DType fallback, const std::vector<DType>& allowed) {
  const int64_t number = node.integer("out_dtype");
  if (number == 0) return fallback;
  std::vector<std::string> names;
  for (const DType type : allowed) {
    if (number == static_cast<int>(type)) return type;
    names.push_back(concat(static_cast<int>(type), " (", type, ")"));
  }
  fail("attribute out_dtype is ", number, "; choose from ", join(names));
}

DType read_packed_type(const Node& node, const char* key, const std::vector<DType>& allowed) {
  if (node.text(key).empty()) return DType::kNone;
  std::vector<const char*> names;
  for (const DType type : allowed) {
    names.push_back(type == DType::kInt8         ? "int8"
                    : type == DType::kInt4       ? "int4"
                    : type == DType::kFloat8E4M3 ? "e4m3"
                    : type == DType::kFloat8E5M2 ? "e5m2"
                                                 : "e2m1");
  }
  return allowed[node.choice(key, names)];
}

void require_shape(const char* name, const Tensor& tensor, std::initializer_list<Shape> allowed) {
  if (tensor && std::find(allowed.begin(), allowed.end(), tensor.shape) == allowed.end())
    fail(name, " has shape ", tensor.shape, ", but needs ", join(allowed, " or "));
}

FloatTable::FloatTable(const Tensor& tensor) {
  const int64_t count = tensor ? tensor.shape.count() : 0;
  *this = FloatTable({tensor.dtype, {count}, tensor.data}, 1, count);
}

FloatTable::FloatTable(const Tensor& tensor, int64_t repeat, int64_t width) {
  const int64_t count = tensor ? checked_product(tensor.shape.rows(), width) : 0;
  if (count == 0) return;
  if (tensor.dtype == DType::kFloat32 && repeat == 1) {
    values_ = static_cast<const float*>(tensor.data);
    return;
  }
  owned_ = Buffer<float>(count);
  values_ = owned_.data();
  const int64_t across = tensor.shape[-1];
  for (int64_t row = 0, rows = tensor.shape.rows(); row < rows; ++row) {
    for (int64_t index = 0; index < across; ++index) {
      const Range columns = piece(width, repeat, index);
      std::fill_n(owned_.data() + row * width + columns.begin, columns.size(),
                  read_scale(tensor, row * across + index));
    }
  }
}

FloatTable FloatTable::spread(const char* name, const Tensor& tensor, int64_t count) {
  require_shape(name, tensor, {{1}, {count}});
  return FloatTable(tensor, tensor.shape == Shape{1} ? count : 1, count);
}

FloatTable FloatTable::by_group(const char* name, const Tensor& tensor, int64_t groups, int64_t count) {
  if (groups < 0) {
    require_shape(name, tensor, {{count}});
  } else {
    require_shape(name, tensor, {{count}, {groups, count}});
  }
  FloatTable table(tensor);
  table.group_stride = tensor.shape.rank() == 2 ? count : 0;
  return table;
}

}  // namespace catlass
