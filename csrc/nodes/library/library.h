// The general operators of our domain, and what their adapters share.
#pragma once

#include "core/buffer.h"
#include "nodes/op_def.h"

namespace catlass {

OpDef matmul_op();
OpDef group_gemm_op();
OpDef quant_matmul_op();
OpDef dequant_matmul_op();
OpDef mx_matmul_op();
OpDef sparse_matmul_op();
OpDef structured_matmul_op();
OpDef complex_matmul_op();
OpDef conv_op();
OpDef dynamic_quant_op();
OpDef mx_quant_op();
OpDef swi_glu_op();
OpDef finalize_routing_op();
OpDef sequence_attention_op();
OpDef mla_op();
OpDef attention_post_op();
OpDef format_cast_op();
// These stand for fused groups. The first takes the attribute out_dtype from its SwiGlu.
const OpDef& gated_mx_matmul_op();
const OpDef& routed_mx_matmul_op();

inline const std::vector<DType> kInt64 = {DType::kInt64};
inline const std::vector<DType> kUint8 = {DType::kUint8};
inline const std::vector<DType> kFp8 = {DType::kFloat8E4M3, DType::kFloat8E5M2};

// The attribute out_dtype, in which 0 stands for `fallback`.
DType read_out_type(const Node& node, DType fallback, const std::vector<DType>& allowed);

// An attribute that names the elements of a uint8 tensor. kNone if it is empty.
DType read_packed_type(const Node& node, const char* key, const std::vector<DType>& allowed);

void require_shape(const char* name, const Tensor& tensor, std::initializer_list<Shape> allowed);

// A small input as floats: a bias or scales.
class FloatTable {
 public:
  FloatTable() = default;
  explicit FloatTable(const Tensor& tensor);
  // Stretches each row to `width`, by repeating each element `repeat` times.
  FloatTable(const Tensor& tensor, int64_t repeat, int64_t width);
  // From [1] or [count].
  static FloatTable spread(const char* name, const Tensor& tensor, int64_t count);
  // From [count], or from [groups, count] if `groups` is not negative.
  static FloatTable by_group(const char* name, const Tensor& tensor, int64_t groups, int64_t count);

  // Null for an input that was left out.
  const float* row(int64_t group = 0, int64_t first = 0) const {
    return values_ ? values_ + group * group_stride + first : nullptr;
  }

  int64_t group_stride = 0;

 private:
  Buffer<float> owned_;
  const float* values_ = nullptr;
};

}  // namespace catlass
