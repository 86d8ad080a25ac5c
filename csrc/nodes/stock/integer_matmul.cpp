// MatMulInteger and onnxruntime's two fused forms of it.
#include <cmath>

#include "core/buffer.h"
#include "nodes/stock/stock.h"
#include "nodes/weight_input.h"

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
    float lowest = 0, highest = 0, poison = 0;
    for (const float value : values) {
      lowest = std::min(lowest, value);
      highest = std::max(highest, value);
      if (!std::isfinite(value)) poison = NAN;
    }
    scale = (highest > lowest ? (highest - lowest) / 255 : 1) + poison;
    const auto code = [](float value) {
      return static_cast<uint8_t>(std::min(255.0f, std::max(0.0f, value)));
    };
    // Adding and taking away 1.5 * 2^23 rounds to even, in a loop that the compiler can vectorize.
    const auto rounded = [](float value) { return (value + 0x1.8p23f) - 0x1.8p23f; };
    zero = code(rounded(-lowest / scale));
    const float divisor = scale, offset = zero;
    uint8_t* __restrict out = codes.data();
    for (size_t i = 0; i < values.size(); ++i) out[i] = code(rounded(values[i] / divisor) + offset);
  }

  Buffer<uint8_t> codes;
  float scale;
  uint8_t zero;
};

template <Form form>
class IntegerMatmul final : public Adapter {
 public:
  IntegerMatmul(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<IntegerKernel>()),
        b_type_(node.input(kB).dtype),
        b_(
            checked(node), {kB, kNone, kNone},
            [](const Tensor& b, const Tensor&, const Tensor&) { return view_integer_weight(b); }, *kernel_) {}

  bool prepack(size_t index) override { return b_.prepack(index); }
  int64_t packed_bytes() const override { return b_.packed_bytes(); }
  const char* compute() const override { return "int8"; }

  void run(const Call& call) const override {
    const WeightPtr b = b_.get(call);
    IntegerArgs args = {call.input(kA),
                        b.get(),
                        b_type_,
                        call.input(form.a_zero),
                        call.input(form.b_zero),
                        call.input(form.a_scale),
                        call.input(form.b_scale),
                        call.input(form.bias)};
    std::optional<DynamicQuantization> quantized;
    if (args.a.dtype == DType::kFloat32) {
      quantized.emplace(args.a);
      args.a = {DType::kUint8, args.a.shape, quantized->codes.data()};
      args.a_zero = {DType::kUint8, {}, &quantized->zero};
      args.a_scale = {DType::kFloat32, {}, &quantized->scale};
    }
    const Shape shape = args.check();
    args.y = call.output(0, shape);
    if (shape.count() > 0) kernel_->run(args, call);
    call.report(args.cost());
  }

 private:
  static const Node& checked(const Node& node) {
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
    return node;
  }

  std::unique_ptr<IntegerKernel> kernel_;
  DType b_type_;
  WeightInput b_;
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
          .kernels = kernel_names<IntegerKernel>,
          .create = make_adapter<IntegerMatmul<form>>,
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
