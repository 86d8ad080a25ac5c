#include "nodes/stock/integer_matmul.h"

#include "nodes/residual.h"
#include "nodes/stock/integer_weight.h"
#include "nodes/stock/stock.h"
#include "nodes/weight_input.h"
#include "ops/stack.h"

namespace catlass {
namespace {

constexpr size_t kNone = WeightInput::kAbsent;

// Where a form keeps each operand. A is always input 0.
struct Form {
  size_t b = 1;
  size_t a_scale = kNone;
  size_t b_scale = kNone;
  size_t a_zero = kNone;
  size_t b_zero = kNone;
  size_t bias = kNone;
  size_t residual = kNone;
  size_t y_scale = kNone;
  size_t y_zero = kNone;
  size_t most_weights = 1;

  // The form of a further weight of the same A, whose inputs follow those of the first in the same order.
  Form of_weight(size_t index) const {
    const size_t shift = index * GroupPort::kCount;
    if (index == 0) return *this;
    return {.b = b + shift, .b_scale = b_scale + shift, .b_zero = b_zero + shift, .bias = bias + shift};
  }
};

constexpr Form kPlain = {.a_zero = 2, .b_zero = 3};
constexpr Form kToFloat = {.a_scale = 2, .b_scale = 3, .a_zero = 4, .b_zero = 5, .bias = 6};
constexpr Form kDynamic = {.b_scale = 2, .b_zero = 3, .bias = 4};
constexpr Form kGroup = {GroupPort::kB,     GroupPort::kAScale, GroupPort::kBScale,   GroupPort::kAZero,
                         GroupPort::kBZero, GroupPort::kBias,   GroupPort::kResidual, GroupPort::kYScale,
                         GroupPort::kYZero, kMostGroupedWeights};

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

// One weight's inputs, and the tables with an entry for each of its columns.
class Columns {
 public:
  // What a product points to during one run.
  struct Held {
    std::shared_ptr<const IntegerWeight> weight;
    std::optional<ColumnTables> tables;
    std::vector<float> scales;
    std::vector<float> biases;
  };

  Columns(const Node& node, Form form)
      : form_(form), has_constant_zeros_(!node.input(form.b_zero) || node.input(form.b_zero).constant) {
    require_constant_matrix(node.input(form.b));
    require_same_type(node, {form.b, form.b_zero});
    // onnxruntime's own fusions may write one for each row of A here.
    const StaticInput& scale = node.input(form.b_scale);
    const auto is_one = [](int64_t size) { return size == 1; };
    if (scale && (!scale.has_shape || (scale.shape.rank() > 1 &&
                                       !std::all_of(scale.shape.begin(), scale.shape.end() - 1, is_one))))
      decline("B's scales may not lie along its columns");
  }

  // Fills in the side of B, from held.weight.
  void complete(Product& product, const Call& call, Held& held) const {
    const IntegerWeight& weight = *held.weight;
    const Tensor zero_point = call.input(form_.b_zero);
    const Tensor scale = call.input(form_.b_scale);
    const Tensor bias = call.input(form_.bias);
    check_count("B's zero point", zero_point, weight.n, "columns");
    check_count("B's scale", scale, weight.n, "columns");
    check_count("the bias", bias, weight.n, "columns");
    if (has_constant_zeros_) std::call_once(once_, [&] { constant_tables_.emplace(weight, zero_point); });
    const ColumnTables& tables =
        has_constant_zeros_ ? *constant_tables_ : held.tables.emplace(weight, zero_point);
    product.term.b = &weight.b;
    product.b_zero = tables.zeros.data();
    product.b_sums = tables.sums.data();
    // The two scales are multiplied first, as in the graphs that these ops stand for.
    product.b_scale = for_each_column(scale, product.a_step, weight.n, held.scales);
    product.bias = for_each_column(bias, 1, weight.n, held.biases);
    product.ldy = weight.n;
  }

 private:
  Form form_;
  bool has_constant_zeros_;
  mutable std::once_flag once_;
  mutable std::optional<ColumnTables> constant_tables_;
};

// S = (A - a_zero) * (B - b_zero), modulo 2^32.  Y = S in int32, or in fp32
// act(a_scale * b_scale * S + bias) + residual. An fp32 A is quantized first, dynamically if it has no scale.
// With a scale for Y, the scaled S is rounded to its levels, and an 8-bit Y gets their codes.
class IntegerMatmul final : public KernelAdapter<ProductKernel, WeightsAdapter> {
 public:
  IntegerMatmul(const Node& node, const KernelChoice& choice, const Form& form)
      : KernelAdapter(choice),
        quantizer_(choice.helper<QuantizeKernel>()),
        form_(form),
        y_type_(node.output_types.at(0)) {
    const auto view = [](const Tensor& b, auto...) {
      return Stack("B", b, {.packed_type = b.dtype, .k_first = true}).first;
    };
    for (size_t index = 0; index < form.most_weights && node.input(form.of_weight(index).b); ++index) {
      columns_.emplace_back(node, form.of_weight(index));
      add_weight(node, {form.of_weight(index).b}, view, [this](Operand b, Lifetime) {
        b.packed = kernel_->pack(b);
        return std::make_shared<IntegerWeight>(b);
      });
    }
    const bool gives_codes = node.input(form.y_zero) && y_type_ == node.input(form.y_zero).dtype;
    if (!gives_codes && y_type_ != (form.b_scale == kNone ? DType::kInt32 : DType::kFloat32))
      decline("its output has the type ", y_type_);
    // The specification gives several scales of A to its columns, which an integer sum cannot honour.
    const StaticInput& a_scale = node.input(form.a_scale);
    if (a_scale && (!a_scale.has_shape || (a_scale.shape.rank() > 0 && a_scale.shape != Shape{1})))
      decline("A has more than one scale");
    if (node.attributes.contains("activation"))
      activation_ = static_cast<Activation>(node.choice("activation", kActivationNames));
  }

  const char* compute() const override { return "int8"; }

  void run(const Call& call) const override {
    const Tensor a = call.input(0);
    const Tensor a_scale = call.input(form_.a_scale);
    if (a.dtype != DType::kFloat32 || a_scale) return multiply(call, a, a_scale, call.input(form_.a_zero));
    float scale;
    uint8_t zero;
    quantizer_->run(QuantizeArgs::dynamic(a, nullptr, &scale, &zero), call);
    multiply(call, a, {DType::kFloat32, {}, &scale}, {DType::kUint8, {}, &zero});
  }

 private:
  void multiply(const Call& call, const Tensor& a, const Tensor& a_scale, const Tensor& a_zero) const {
    std::array<Columns::Held, kMostGroupedWeights> held;
    for (size_t index = 0; index < weights_.size(); ++index) {
      held[index].weight = std::static_pointer_cast<const IntegerWeight>(weights_[index].get(call));
      const int64_t k = held[index].weight->k;
      if (a.shape.rank() == 0 || a.shape[-1] != k)
        fail("the input has shape ", a.shape, ", but the weight needs a last axis of K=", k);
    }
    const int64_t m = a.shape.rows();
    check_count("A's zero point", a_zero, m, "rows");
    if (a_scale && a_scale.shape.count() != 1)
      fail("A's scale has shape ", a_scale.shape, ", but needs one element");
    std::vector<int32_t> a_zeros = zero_points(a_zero, m);
    if (a.dtype == DType::kFloat32 && a_zero.dtype == DType::kInt8) {
      // The kernel makes unsigned codes of floats.
      for (int32_t& zero : a_zeros) zero += 128;
    }
    Product shared;
    shared.term.a = Stack("A", {a.dtype, {m, a.shape[-1]}, a.data}, {.packed_type = a.dtype}).first;
    shared.a_zero = a_zeros.data();
    shared.a_step = a_scale ? *static_cast<const float*>(a_scale.data) : 1;
    Levels levels;
    if (const Tensor y_scale = call.input(form_.y_scale)) {
      levels = levels_of(y_scale, call.input(form_.y_zero));
      shared.z_levels = &levels;
    }
    const auto output_shape = [&](size_t index) { return a.shape.with(-1, held[index].weight->n); };
    add_to_residual(call, output_shape(0), call.input(form_.residual), [&](void* y, const Tensor& addend) {
      ProductArgs args;
      args.y_type = y_type_;
      args.activation = activation_;
      for (size_t index = 0; index < columns_.size(); ++index) {
        Product product = shared;
        columns_[index].complete(product, call, held[index]);
        product.residual = addend.data;
        product.y = index == 0 ? y : call.output(index, output_shape(index));
        args.add(product);
      }
      run_and_report(args, call);
    });
  }

  std::unique_ptr<QuantizeKernel> quantizer_;
  Form form_;
  DType y_type_;
  Activation activation_ = Activation::kNone;
  std::deque<Columns> columns_;  // for each weight
};

template <const Form& form>
OpDef define(const char* domain, const char* type, std::vector<Port> inputs) {
  const int version = *domain ? 1 : 10;
  return {.domain = domain,
          .type = type,
          .inputs = std::move(inputs),
          .outputs = {{"Y", {form.b_scale == kNone ? DType::kInt32 : DType::kFloat32}}},
          .attributes = {},
          .adapter = factory_of<IntegerMatmul, form>,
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
  return make_adapter<IntegerMatmul, kGroup>(node, choice);
}

OpDef group_op(const char* type) {
  const std::vector<Port> further = {
      {"residual", kFloat32, true}, {"y_scale", kFloat32, true}, {"y_zero_point", kBytes, true}};
  OpDef op = define<kGroup>(kOnnx, type, to_float_ports(kBytes + kFloat32) + further);
  for (size_t index = 0; op.inputs.size() < kMostGroupedWeights * GroupPort::kCount; ++index)
    op.inputs.push_back({op.inputs[index].name, op.inputs[index].types, true});
  op.outputs.resize(kMostGroupedWeights, {"Y", kFloat32, true});
  op.attributes = {{"activation", "none"}};
  op.adapter.create = make_group;
  return op;
}

}  // namespace

std::vector<OpDef> integer_matmul_ops() {
  return {define<kPlain>(
              kOnnx, "MatMulInteger",
              {{"A", kBytes}, {"B", kBytes}, {"a_zero_point", kBytes, true}, {"b_zero_point", kBytes, true}}),
          define<kToFloat>(kMicrosoft, "MatMulIntegerToFloat", to_float_ports(kBytes)),
          define<kDynamic>(kMicrosoft, "DynamicQuantizeMatMul",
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
