// MatMulInteger, onnxruntime's fused forms of it, and our own, as one general product with zero points.
#include "nodes/residual.h"
#include "nodes/stock/integer_weight.h"
#include "nodes/stock/stock.h"
#include "nodes/weight_input.h"
#include "ops/stack.h"

namespace catlass {
namespace {

constexpr size_t kNone = WeightInput::kAbsent;
constexpr size_t kA = 0;
constexpr size_t kB = 1;

// Where a form keeps each operand.
struct Form {
  size_t a_scale = kNone;
  size_t b_scale = kNone;
  size_t a_zero = kNone;
  size_t b_zero = kNone;
  size_t bias = kNone;
  size_t residual = kNone;
  size_t y_scale = kNone;
  size_t y_zero = kNone;
};

constexpr Form kToFloat = {2, 3, 4, 5, 6};
constexpr Form kGroup = {2, 3, 4, 5, 6, 7, 8, 9};

// A scale or bias times `factor`, for each of n columns. Uses `copy` unless the tensor is just that.
const float* for_each_column(const Tensor& tensor, float factor, int64_t n, std::vector<float>& copy) {
  const float* values = static_cast<const float*>(tensor.data);
  if (!tensor || (tensor.shape.count() == n && factor == 1)) return values;
  tensor.shape.count() == n ? copy.assign(values, values + n) : copy.assign(n, values[0]);
  for (float& value : copy) value *= factor;
  return copy.data();
}

// The values that survive quantizing and dequantizing with this scale and zero point.
Levels levels_of(const Tensor& scale, const Tensor& zero_point) {
  const float lowest_code = zero_point.dtype == DType::kInt8 ? -128 : 0;
  const float lowest = lowest_code - static_cast<float>(zero_points(zero_point, 1)[0]);
  return {*static_cast<const float*>(scale.data), lowest, lowest + 255};
}

// S = (A - a_zero) * (B - b_zero), modulo 2^32.  Y = S in int32, or in fp32
// act(a_scale * b_scale * S + bias) + residual. An fp32 A is quantized first, dynamically if it has no scale.
// With a scale for Y, the scaled S is rounded to its levels, and an 8-bit Y gets their codes.
template <Form form>
class IntegerMatmul final : public KernelAdapter<ProductKernel, WeightsAdapter> {
 public:
  IntegerMatmul(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        quantizer_(choice.helper<QuantizeKernel>()),
        y_type_(node.output_types.at(0)),
        has_constant_b_zero_(!node.input(form.b_zero) || node.input(form.b_zero).constant) {
    check_node(node);
    if (node.attributes.contains("activation"))
      activation_ = static_cast<Activation>(node.choice("activation", kActivationNames));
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
    const Tensor a_scale = call.input(form.a_scale);
    if (a.dtype != DType::kFloat32 || a_scale) return multiply(call, a, a_scale, call.input(form.a_zero));
    float scale;
    uint8_t zero;
    quantizer_->run(QuantizeArgs::dynamic(a, nullptr, &scale, &zero), call);
    multiply(call, a, {DType::kFloat32, {}, &scale}, {DType::kUint8, {}, &zero});
  }

 private:
  void multiply(const Call& call, const Tensor& a, const Tensor& a_scale, const Tensor& a_zero) const {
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

    std::vector<int32_t> a_zeros = zero_points(a_zero, m);
    if (a.dtype == DType::kFloat32 && a_zero.dtype == DType::kInt8) {
      // The kernel makes unsigned codes of floats.
      for (int32_t& zero : a_zeros) zero += 128;
    }
    std::optional<ColumnTables> for_this_run;
    if (has_constant_b_zero_) std::call_once(once_, [&] { constant_tables_.emplace(*weight, b_zero); });
    const ColumnTables& tables =
        has_constant_b_zero_ ? *constant_tables_ : for_this_run.emplace(*weight, b_zero);
    ProductArgs args;
    args.y_type = y_type_;
    args.activation = activation_;
    Product& product = args.products.emplace_back();
    product.term = {Stack("A", {a.dtype, {m, weight->k}, a.data}, {.packed_type = a.dtype}).first,
                    &weight->b};
    product.a_zero = a_zeros.data();
    product.b_zero = tables.zeros.data();
    product.b_sums = tables.sums.data();
    product.a_step = a_scale ? *static_cast<const float*>(a_scale.data) : 1;
    // The two scales are multiplied first, as in the graphs that these ops stand for.
    std::vector<float> scales;
    product.b_scale = for_each_column(b_scale, product.a_step, n, scales);
    Levels levels;
    if (const Tensor y_scale = call.input(form.y_scale)) {
      levels = levels_of(y_scale, call.input(form.y_zero));
      product.z_levels = &levels;
    }
    std::vector<float> biases;
    product.bias = for_each_column(bias, 1, n, biases);
    product.ldy = n;
    add_to_residual(call, a.shape.with(-1, n), call.input(form.residual), [&](void* y, const Tensor& addend) {
      product.residual = addend.data;
      product.y = y;
      if (m > 0 && n > 0) run_and_report(args, call);
    });
  }

  static void check_node(const Node& node) {
    require_constant_matrix(node.input(kB));
    require_same_type(node, {kB, form.b_zero});
    const DType y_type = node.output_types.at(0);
    const bool gives_codes = node.input(form.y_zero) && y_type == node.input(form.y_zero).dtype;
    if (!gives_codes && y_type != (form.b_scale == kNone ? DType::kInt32 : DType::kFloat32))
      decline("its output has the type ", y_type);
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

  std::unique_ptr<QuantizeKernel> quantizer_;
  DType y_type_;
  Activation activation_ = Activation::kNone;
  bool has_constant_b_zero_;
  mutable std::once_flag once_;
  mutable std::optional<ColumnTables> constant_tables_;
};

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

std::vector<Port> to_float_ports(const std::vector<DType>& a_types) {
  return {{"A", a_types},
          {"B", kBytes},
          {"a_scale", kFloat32, true},
          {"b_scale", kFloat32},
          {"a_zero_point", kBytes, true},
          {"b_zero_point", kBytes, true},
          {"bias", kFloat32, true}};
}

// A rule for MatMul may name a kernel that only float weights have.
std::unique_ptr<Adapter> make_group(const Node& node, const KernelChoice& choice) {
  if (std::ranges::count(kernel_names<ProductKernel>(), choice.name, &KernelName::name) == 0)
    decline("a product of 8-bit codes has no kernel '", choice.name, "'");
  return make_adapter<IntegerMatmul<kGroup>>(node, choice);
}

OpDef group_op(const char* type) {
  const std::vector<Port> further = {
      {"residual", kFloat32, true}, {"y_scale", kFloat32, true}, {"y_zero_point", kBytes, true}};
  OpDef op = define<kGroup>(kOnnx, type, to_float_ports(kBytes + kFloat32) + further);
  op.attributes = {{"activation", "none"}};
  op.adapter.create = make_group;
  return op;
}

}  // namespace

std::vector<OpDef> integer_matmul_ops() {
  return {define<Form{.a_zero = 2, .b_zero = 3}>(
              kOnnx, "MatMulInteger",
              {{"A", kBytes}, {"B", kBytes}, {"a_zero_point", kBytes, true}, {"b_zero_point", kBytes, true}}),
          define<kToFloat>(kMicrosoft, "MatMulIntegerToFloat", to_float_ports(kBytes)),
          define<Form{.b_scale = 2, .b_zero = 3, .bias = 4}>(kMicrosoft, "DynamicQuantizeMatMul",
                                                             {{"A", kFloat32},
                                                              {"B", kBytes},
                                                              {"b_scale", kFloat32},
                                                              {"b_zero_point", kBytes, true},
                                                              {"bias", kFloat32, true}}),
          dynamic_quantize_op(), conv_integer_op()};
}

const OpDef& scaled_integer_matmul_op() {
  static const OpDef op = group_op("MatMulInteger");
  return op;
}

const OpDef& qdq_matmul_op() {
  static const OpDef op = group_op("MatMul");
  return op;
}

}  // namespace catlass
