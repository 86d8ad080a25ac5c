// MatMulInteger and onnxruntime's two fused forms of it, as one general product with zero points.
#include <cmath>

#include "core/buffer.h"
#include "nodes/stock/stock.h"
#include "nodes/weight_input.h"
#include "ops/stack.h"

namespace catlass {
namespace {

constexpr size_t kNone = WeightInput::kAbsent;
constexpr size_t kA = 0, kB = 1;

// Where a form keeps each operand.
struct Form {
  size_t a_zero, b_zero, a_scale, b_scale, bias;
};

// ONNX's DynamicQuantizeLinear: uint8, with one scale and zero point over a range that includes 0.
struct DynamicQuantization {
  explicit DynamicQuantization(const Tensor& x) : codes(x.shape.count()) {
    const std::span values(static_cast<const float*>(x.data), x.shape.count());
    float lowest = 0;
    float highest = 0;
    bool is_finite = true;
    for (const float value : values) {
      lowest = std::min(lowest, value);
      highest = std::max(highest, value);
      if (!std::isfinite(value)) is_finite = false;
    }
    scale = !is_finite ? NAN : highest > lowest ? (highest - lowest) / 255 : 1;
    const auto code = [](float value) {
      return static_cast<uint8_t>(std::min(255.0f, std::max(0.0f, value)));
    };
    // Adding and taking away 1.5 * 2^23 rounds to even, in a loop that the compiler can vectorize.
    const auto rounded = [](float value) { return (value + 0x1.8p23f) - 0x1.8p23f; };
    zero = code(rounded(-lowest / scale));
    const float divisor = scale;
    const float offset = zero;
    uint8_t* __restrict out = codes.data();
    for (size_t i = 0; i < values.size(); ++i) out[i] = code(rounded(values[i] / divisor) + offset);
  }

  Buffer<uint8_t> codes;
  float scale;
  uint8_t zero;
};

// B, and the sum of each of its columns.
struct IntegerWeight final : PackedWeight {
  explicit IntegerWeight(const Operand& b) : PackedWeight(b.lines, b.k), b(b), column_sums(n) {
    const uint8_t* row = static_cast<const uint8_t*>(b.data);
    const uint8_t offset = b.code_offset();
    for (int64_t i = 0; i < k; ++i, row += n) {
      for (int64_t j = 0; j < n; ++j) column_sums[j] += (row[j] ^ offset) - offset;
    }
  }
  int64_t bytes() const override { return b.packed ? b.packed->bytes() + 4 * n : 0; }

  Operand b;
  std::vector<uint32_t> column_sums;
};

void check_count(const char* name, const Tensor& tensor, int64_t count, const char* unit) {
  if (tensor && tensor.shape.count() != 1 && tensor.shape.count() != count)
    fail(name, " has shape ", tensor.shape, ", but needs one element, or one for each of ", count, " ", unit);
}

// `count` zero points, from a tensor that holds so many or one for all. They are 0 if it is left out.
std::vector<int32_t> zero_points(const Tensor& tensor, int64_t count) {
  std::vector<int32_t> values(count);
  const int64_t stride = tensor.shape.count() > 1 ? 1 : 0;
  const uint8_t* bytes = static_cast<const uint8_t*>(tensor.data);
  for (int64_t i = 0; tensor && i < count; ++i)
    values[i] = tensor.dtype == DType::kInt8 ? static_cast<int8_t>(bytes[i * stride]) : bytes[i * stride];
  return values;
}

// Product::b_zero and Product::b_sums.
struct ColumnTables {
  ColumnTables(const IntegerWeight& b, const Tensor& b_zero) : zeros(zero_points(b_zero, b.n)), sums(b.n) {
    for (int64_t j = 0; j < b.n; ++j) sums[j] = static_cast<int32_t>(b.column_sums[j] - b.k * zeros[j]);
  }

  std::vector<int32_t> zeros;
  std::vector<int32_t> sums;
};

// A scale or bias times `factor`, for each of n columns. Uses `copy` unless the tensor is just that.
const float* for_each_column(const Tensor& tensor, float factor, int64_t n, std::vector<float>& copy) {
  const float* values = static_cast<const float*>(tensor.data);
  if (!tensor || (tensor.shape.count() == n && factor == 1)) return values;
  tensor.shape.count() == n ? copy.assign(values, values + n) : copy.assign(n, values[0]);
  for (float& value : copy) value *= factor;
  return copy.data();
}

// S = (A - a_zero) * (B - b_zero), modulo 2^32.  Y = S in int32, or a_scale * b_scale * S + bias in fp32.
template <Form form>
class IntegerMatmul final : public KernelAdapter<ProductKernel, WeightsAdapter> {
 public:
  IntegerMatmul(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        has_constant_b_zero_(!node.input(form.b_zero) || node.input(form.b_zero).constant) {
    check_node(node);
    const auto view = [](const Tensor& b, auto...) {
      return Stack("B", b, {.packed_type = b.dtype, .k_first = true}).first;
    };
    add_weight(node, {kB}, view, [this](Operand b, Lifetime) {
      b.packed = kernel_->pack(b);
      return std::make_shared<IntegerWeight>(b);
    });
  }

  const char* compute() const override { return "int8"; }

  void run(const Call& call) const override {
    const Tensor a = call.input(kA);
    if (a.dtype != DType::kFloat32)
      return multiply(call, a, call.input(form.a_zero), call.input(form.a_scale));
    const DynamicQuantization quantized(a);
    multiply(call, {DType::kUint8, a.shape, quantized.codes.data()}, {DType::kUint8, {}, &quantized.zero},
             {DType::kFloat32, {}, &quantized.scale});
  }

 private:
  void multiply(const Call& call, const Tensor& a, const Tensor& a_zero, const Tensor& a_scale) const {
    const auto weight = std::static_pointer_cast<const IntegerWeight>(weights_[0].get(call));
    const int64_t m = a.shape.rows();
    const int64_t n = weight->n;
    const Tensor b_zero = call.input(form.b_zero);
    const Tensor b_scale = call.input(form.b_scale);
    const Tensor bias = call.input(form.bias);
    if (a.shape.rank() == 0 || a.shape[-1] != weight->k)
      fail("the input has shape ", a.shape, ", but the weight needs a last axis of K=", weight->k);
    check_count("A's zero point", a_zero, m, "rows");
    if (a_scale && a_scale.shape.count() != 1)
      fail("A's scale has shape ", a_scale.shape, ", but needs one element");
    check_count("B's zero point", b_zero, n, "columns");
    check_count("B's scale", b_scale, n, "columns");
    check_count("the bias", bias, n, "columns");
    void* y = call.output(0, a.shape.with(-1, n));
    if (m == 0 || n == 0) return;

    const std::vector<int32_t> a_zeros = zero_points(a_zero, m);
    std::optional<ColumnTables> for_this_run;
    if (has_constant_b_zero_) std::call_once(once_, [&] { constant_tables_.emplace(*weight, b_zero); });
    const ColumnTables& tables =
        has_constant_b_zero_ ? *constant_tables_ : for_this_run.emplace(*weight, b_zero);
    // The two scales are multiplied first, as in the graphs that these ops stand for.
    const float factor = a_scale ? *static_cast<const float*>(a_scale.data) : 1;
    std::vector<float> scales, biases;
    ProductArgs args;
    args.y_type = b_scale ? DType::kFloat32 : DType::kInt32;
    Product& product = args.products.emplace_back();
    product.term = {Stack("A", {a.dtype, {m, weight->k}, a.data}, {.packed_type = a.dtype}).first,
                    &weight->b};
    product.a_zero = a_zeros.data();
    product.b_zero = tables.zeros.data();
    product.b_sums = tables.sums.data();
    product.b_scale = for_each_column(b_scale, factor, n, scales);
    product.bias = for_each_column(bias, 1, n, biases);
    product.y = y;
    product.ldy = n;
    run_and_report(args, call);
  }

  static void check_node(const Node& node) {
    require_constant_matrix(node.input(kB));
    require_same_type(node, {kB, form.b_zero});
    // The specification gives several scales of A to its columns, which an integer sum cannot honour.
    const StaticInput& a_scale = node.input(form.a_scale);
    if (a_scale && (!a_scale.has_shape || (a_scale.shape.rank() > 0 && a_scale.shape != Shape{1})))
      decline("A has more than one scale");
    // onnxruntime's own fusions may write one for each row of A here.
    const StaticInput& b_scale = node.input(form.b_scale);
    const auto is_one = [](int64_t size) { return size == 1; };
    if (b_scale &&
        (!b_scale.has_shape ||
         (b_scale.shape.rank() > 1 && !std::all_of(b_scale.shape.begin(), b_scale.shape.end() - 1, is_one))))
      decline("B's scales may not lie along its columns");
  }

  bool has_constant_b_zero_;
  mutable std::once_flag once_;
  mutable std::optional<ColumnTables> constant_tables_;
};

const std::vector<DType> kBytes = {DType::kInt8, DType::kUint8};

template <Form form>
OpDef define(const char* domain, const char* type, std::vector<Port> inputs) {
  const int version = *domain ? 1 : 10;
  return {.domain = domain,
          .type = type,
          .inputs = std::move(inputs),
          .outputs = {{"Y", {form.b_scale == kNone ? DType::kInt32 : DType::kFloat32}}},
          .attributes = {},
          .adapter = factory_of<IntegerMatmul<form>>,
          .first_version = version,
          .last_version = version};
}

OpDef to_float_op(const char* domain, const char* type) {
  return define<Form{4, 5, 2, 3, 6}>(domain, type,
                                     {{"A", kBytes},
                                      {"B", kBytes},
                                      {"a_scale", kFloat32, true},
                                      {"b_scale", kFloat32},
                                      {"a_zero_point", kBytes, true},
                                      {"b_zero_point", kBytes, true},
                                      {"bias", kFloat32, true}});
}

}  // namespace

std::vector<OpDef> integer_matmul_ops() {
  return {define<Form{2, 3, kNone, kNone, kNone}>(
              kOnnx, "MatMulInteger",
              {{"A", kBytes}, {"B", kBytes}, {"a_zero_point", kBytes, true}, {"b_zero_point", kBytes, true}}),
          to_float_op(kMicrosoft, "MatMulIntegerToFloat"),
          define<Form{kNone, 3, kNone, 2, 4}>(kMicrosoft, "DynamicQuantizeMatMul",
                                              {{"A", kFloat32},
                                               {"B", kBytes},
                                               {"b_scale", kFloat32},
                                               {"b_zero_point", kBytes, true},
                                               {"bias", kFloat32, true}})};
}

const OpDef& scaled_integer_matmul_op() {
  static const OpDef op = to_float_op(kOnnx, "MatMulInteger");
  return op;
}

}  // namespace catlass
