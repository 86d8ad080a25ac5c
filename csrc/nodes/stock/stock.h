// Adapters for the ops of ONNX and of onnxruntime, written to their published specifications.
#pragma once

#include "nodes/op_def.h"

namespace catlass {

constexpr const char* kOnnx = "";
constexpr const char* kMicrosoft = "com.microsoft";

OpDef matmul_nbits_op();
OpDef group_query_attention_op();
OpDef attention_op();
OpDef gather_block_quantized_op();
std::vector<OpDef> float_matmul_ops();
std::vector<OpDef> integer_matmul_ops();
std::vector<OpDef> norm_ops();
// Only a device runs these. All inputs but the first say which elements to take.
const std::vector<OpDef>& take_ops();

// MatMul whose constant B is a vector or a stack of matrices.
std::unique_ptr<Adapter> make_stacked_matmul(const Node& node, const KernelChoice& choice);

// The rest stand for several nodes, and have the type of the matmul among them.

// MatMul or Gemm behind DequantizeLinear: Gemm's inputs and attributes, then the scale, the zero point, and
// DequantizeLinear's attributes.
const OpDef& dequantized_matmul_op(bool gemm);
// MatMulInteger, Cast, Mul and perhaps Add: the inputs of MatMulIntegerToFloat.
const OpDef& scaled_integer_matmul_op();

inline void require_constant_matrix(const StaticInput& weight) {
  if (!weight.constant) decline("the weight is not a constant");
  if (weight.shape.rank() != 2) decline("the weight is not a matrix");
}

}  // namespace catlass
