// Adapters for the ops of ONNX and of onnxruntime, written to their published specifications.
#pragma once

#include "core/scalar.h"
#include "nodes/op_def.h"

namespace catlass {

constexpr const char* kOnnx = "";
constexpr const char* kMicrosoft = "com.microsoft";
// Of the attribute accuracy_level. Lower levels allow no less than 16-bit floats, and get fp32.
constexpr int64_t kInt8Level = 4;

OpDef matmul_nbits_op();
OpDef group_query_attention_op();
OpDef attention_op();
OpDef gather_block_quantized_op();
std::vector<OpDef> float_matmul_ops();
std::vector<OpDef> integer_matmul_ops();
OpDef dynamic_quantize_op();
OpDef conv_integer_op();
std::vector<OpDef> norm_ops();
std::vector<OpDef> mixture_ops();
std::vector<OpDef> recurrent_ops();
std::vector<OpDef> rotary_ops();
OpDef multi_head_attention_op();
OpDef stock_paged_attention_op();
OpDef stock_conv_op();
// Only a step plan runs these.
const std::vector<OpDef>& take_ops();

// MatMul whose constant B is a vector or a stack of matrices.
std::unique_ptr<Adapter> make_stacked_matmul(const Node& node, const KernelChoice& choice);

// The rest stand for several nodes, and have the type of the matmul among them.

// MatMul or Gemm behind DequantizeLinear: Gemm's inputs and attributes, then the scale, the zero point, and
// DequantizeLinear's attributes.
const OpDef& dequantized_matmul_op(bool gemm);

// Attention, the rotary embedding and the RMS norm, spelled out in plain ops. Each has the type of the one
// node that it is sure to hold: Softmax, Neg and ReduceMean.
std::vector<OpDef> spelled_ops();

// From running totals that start at 0. A length may come out negative.
inline std::vector<int64_t> lengths_between(const Tensor& totals) {
  if (totals.shape.rank() != 1 || totals.shape[0] == 0 || read_index(totals.data, totals.dtype, 0) != 0)
    fail("the running totals of the lengths have shape ", totals.shape,
         ", but need one axis that starts with 0");
  std::vector<int64_t> lengths;
  for (int64_t i = 1; i < totals.shape[0]; ++i)
    lengths.push_back(read_index(totals.data, totals.dtype, i) -
                      read_index(totals.data, totals.dtype, i - 1));
  return lengths;
}

inline void require_constant_matrix(const StaticInput& weight) {
  if (!weight.constant) decline("the weight is not a constant");
  if (weight.shape.rank() != 2) decline("the weight is not a matrix");
}

}  // namespace catlass
