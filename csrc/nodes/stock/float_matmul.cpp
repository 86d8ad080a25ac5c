// MatMul and Gemm with a constant weight, stored as floats or behind DequantizeLinear.
#include "core/buffer.h"
#include "core/scalar.h"
#include "nodes/linear_adapter.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kC, kScale, kZeroPoint };

WeightInput::View dequantized_view(const Node& node, bool k_first) {
  const int64_t axis = node.integer("axis"), block_size = node.integer("block_size");
  const bool along_k = (axis == 0 || axis == -2) == k_first;
  return [=](const Tensor& codes, const Tensor& scale, const Tensor& zero_point) {
    WeightView view = view_matrix(codes, k_first);
    int64_t row_stride = 0, column_stride = 0;
    if (block_size > 0) {
      if (!along_k || block_size % 16 != 0 || block_size > kMaxMatrixSide)
        decline("its blocks are not multiples of 16 along K");
      const int64_t blocks = ceil_div(view.k, block_size);
      require_shape("the scale", scale, codes.shape.with(k_first ? 0 : 1, blocks));
      view.block_size = block_size;
      row_stride = k_first ? 1 : blocks;
      column_stride = k_first ? view.n : 1;
    } else if (scale.shape.count() != 1) {
      if (along_k) decline("its weight has a scale for each k");
      require_shape("the scale", scale, {view.n});
      row_stride = 1;
    }
    if (zero_point && zero_point.shape.count() != scale.shape.count()) {
      fail("the zero point has shape ", zero_point.shape, ", but needs the scale's, ", scale.shape);
    }
    view.scales = table_of(scale, row_stride, column_stride);
    view.zero_points = zero_point ? table_of(zero_point, row_stride, column_stride) : zero_of(codes.dtype);
    return view;
  };
}

void require_gain(const Node& node, const KernelChoice& choice) {
  if (node.input(kB).dtype == DType::kFloat32 && node.precision == Precision::kStored && !choice.wanted())
    decline("the CPU provider is as fast in fp32 where the node is small or stands alone");
}

template <bool IsGemm>
class FloatMatmul final : public LinearAdapter {
 public:
  FloatMatmul(const Node& node, const KernelChoice& choice) : LinearAdapter(choice) {
    require_constant_matrix(node.input(kB));
    bool k_first = true;
    if constexpr (IsGemm) {
      k_first = node.integer("transB") == 0;
      transposed_ = node.integer("transA") != 0;
      fixed_.alpha = node.real("alpha");
      beta_ = node.real("beta");
      n_ = node.input(kB).shape[k_first ? 1 : 0];
    }
    if (node.input(kScale)) {
      add_weight(node, {kB, kScale, kZeroPoint}, dequantized_view(node, k_first));
      const bool int8 = k_first && choice.options.dequantized_int8;
      fixed_.compute = choice.options.compute.value_or(int8 ? Compute::kInt8 : Compute::kFp32);
    } else {
      require_gain(node, choice);
      add_float_weight(node, choice, kB, [=](const Tensor& matrix) { return view_matrix(matrix, k_first); });
    }
  }

  void run(const Call& call) const override {
    Tensor a = call.input(kA);
    if (!IsGemm) return multiply(call, a, {}, {});
    if (a.shape.rank() != 2) fail("A has shape ", a.shape, ", but must be a matrix");
    Buffer<float> a_copy, c_copy;
    if (transposed_) a = spread(a, {a.shape[1], a.shape[0]}, 1, a.shape[1], 1, a_copy);
    const Tensor c = beta_ != 0 ? call.input(kC) : Tensor{};
    if (!c) return multiply(call, a, {}, {});

    const int64_t columns = c.shape.rank() > 0 ? c.shape[-1] : 1, rows = c.shape.rows();
    if (c.shape.rank() > 2 || (columns != 1 && columns != n_) || (rows != 1 && rows != a.shape[0])) {
      fail("C has shape ", c.shape, ", but must broadcast to ", Shape{a.shape[0], n_});
    }
    if (rows == 1 && columns == n_ && beta_ == 1) return multiply(call, a, {c.dtype, {n_}, c.data}, {});
    multiply(call, a, {},
             spread(c, {a.shape[0], n_}, rows == 1 ? 0 : columns, columns == 1 ? 0 : 1, beta_, c_copy));
  }

 private:
  // Copies `from`, read with the given strides and times `factor`, into a dense matrix.
  static Tensor spread(const Tensor& from, const Shape& shape, int64_t row_stride, int64_t column_stride,
                       float factor, Buffer<float>& memory) {
    memory = Buffer<float>(shape.count());
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (int64_t column = 0; column < shape[1]; ++column) {
        const float value = read_float(from.data, from.dtype, row * row_stride + column * column_stride);
        write_float(memory.data(), from.dtype, row * shape[1] + column, factor * value);
      }
    }
    return {from.dtype, shape, memory.data()};
  }

  bool transposed_ = false;
  float beta_ = 0;
  int64_t n_ = 0;
};

std::unique_ptr<Adapter> create_matmul(const Node& node, const KernelChoice& choice) {
  if (!node.input(kB).constant || node.input(kB).shape.rank() == 2 || node.input(kScale))
    return make_adapter<FloatMatmul<false>>(node, choice);
  if (!choice.wanted()) decline("the weight is not a matrix");
  return make_stacked_matmul(node, choice);
}

OpDef float_matmul_op(bool gemm) {
  OpDef op = {.domain = kOnnx,
              .type = gemm ? "Gemm" : "MatMul",
              .inputs = {{"A", kFloats}, {"B", kFloats}},
              .outputs = {{"Y", kFloats}},
              .attributes = {},
              .adapter = {kernel_names<LinearKernel>, gemm ? make_adapter<FloatMatmul<true>> : create_matmul},
              .first_version = gemm ? 7 : 1,
              .last_version = 13};
  if (gemm) {
    op.inputs.push_back({"C", kFloats, true});
    op.attributes = {{"alpha", 1.0f}, {"beta", 1.0f}, {"transA", 0}, {"transB", 0}};
  }
  return op;
}

OpDef with_dequantization(OpDef op) {
  const std::vector<DType> codes = {DType::kInt8, DType::kUint8, DType::kInt4, DType::kUint4};
  op.inputs = {
      {"A", kFloats}, {"B", codes}, {"C", kFloats, true}, {"scale", kFloats}, {"zero_point", codes, true}};
  op.attributes.insert(op.attributes.end(), {{"axis", 1}, {"block_size", 0}, fixed("output_dtype", 0)});
  return op;
}

}  // namespace

std::vector<OpDef> float_matmul_ops() { return {float_matmul_op(false), float_matmul_op(true)}; }

const OpDef& dequantized_matmul_op(bool gemm) {
  static const OpDef ops[] = {with_dequantization(float_matmul_op(false)),
                              with_dequantization(float_matmul_op(true))};
  return ops[gemm];
}

}  // namespace catlass
