#include "nodes/stock/layer.h"

#include <cstring>

#include "core/buffer.h"
#include "cpu/schedule/row_chunks.h"
#include "nodes/linear_adapter.h"
#include "nodes/residual.h"
#include "nodes/stock/stock.h"

namespace catlass::layer {
namespace {

// The biases of several weights end to end, with zeros for a weight that has none.
class JoinedBias {
 public:
  void append(const Tensor& bias, int64_t columns, DType type) {
    const size_t start = bytes_.size();
    bytes_.resize(start + columns * size_of(type));
    columns_ += columns;
    if (!bias) return;
    std::memcpy(bytes_.data() + start, bias.data, bytes_.size() - start);
    type_ = type;
  }
  Tensor tensor() const {
    return type_ == DType::kNone ? Tensor{} : Tensor{type_, {columns_}, bytes_.data()};
  }

 private:
  std::vector<char> bytes_;
  int64_t columns_ = 0;
  DType type_ = DType::kNone;
};

// Some rows of a tensor, as a matrix.
Tensor rows_of(const Tensor& tensor, Range rows) {
  if (!tensor) return {};
  const int64_t width = tensor.shape[-1];
  return {tensor.dtype, {rows.size(), width}, advance(tensor.data, tensor.dtype, rows.begin * width)};
}

class Layer final : public LinearAdapter {
 public:
  Layer(const Node& node, const KernelChoice& choice)
      : LinearAdapter(choice),
        type_(node.input(kX).dtype),
        adds_norm_(node.flag("adds_norm")),
        gives_norm_(node.has_output(kNormOutput)) {
    for (size_t index = kWeight; index < kInputs; ++index) require_same_type(node, {kX, index});
    const int64_t gating = node.integer("gating");
    for (size_t part = 0; part < LinearArgs::kMostParts && node.input(weight_input(part)); ++part) {
      if (gating == kSecondHalf || gating == kFirstHalf) {
        add_part(node, choice, weight_input(part), 2, gating == kSecondHalf ? 0 : 1, bias_);
        add_part(node, choice, weight_input(part), 2, gating == kSecondHalf ? 1 : 0, bias_);
      } else {
        add_part(node, choice, weight_input(part), 1, 0, bias_);
      }
    }
    parts_ = weights_.size();
    if (node.input(kLastWeight)) add_part(node, choice, kLastWeight, 1, 0, last_bias_);
    fixed_.activation = static_cast<Activation>(node.choice("activation", kActivationNames));
    fixed_.gated = gating != kNoGating;
    fixed_.allows_rough_activation = fixed_.compute == Compute::kInt8;
    if (node.input(kNormScale)) norm_ = choice.helper<NormKernel>();
    epsilon_ = node.real("epsilon");
  }

  const char* compute() const override {
    const bool rounds_own_results = norm_ || has_last() || fixed_.activation == Activation::kGeluErf;
    if (!rounds_own_results || fixed_.compute == Compute::kFp32) return LinearAdapter::compute();
    return fixed_.compute == Compute::kBf16 ? "bf16_chained" : "int8_chained";
  }

  void run(const Call& call) const override {
    Run run;
    for (size_t index = 0; index < weights_.size(); ++index) run.weights[index] = weights_[index].get(call);
    run.x = call.input(kX);
    const Shape& shape = run.x.shape;
    first_step(run, run.x).check();
    if (norm_) {
      run.norm.x = run.x;
      run.norm.weight = call.input(kNormScale);
      run.norm.bias = call.input(kNormBias);
      run.norm.centered = true;
      run.norm.epsilon = epsilon_;
      run.norm.check();
      run.norm.y = gives_norm_ ? call.output(kNormOutput, shape) : nullptr;
    }
    for (size_t part = 1; has_several_outputs() && part < parts_; ++part)
      run.outputs[part] = call.output(part, shape.with(-1, run.weights[part]->n));
    const auto compute = [&](void* y, const Tensor& addend) {
      run.outputs[0] = y;
      run.residual = addend;
      if (shape.rows() == 0) return;
      cpu::for_row_chunks(call, shape.rows(),
                          [&](Range rows, const Executor& executor) { run_rows(run, rows, executor); });
    };
    const int64_t columns = run.weights[has_last() ? parts_ : 0]->n;
    add_to_residual(call, shape.with(-1, columns), call.input(kResidual), compute);
    for (size_t index = 0; index < weights_.size(); ++index) {
      const PackedWeight& weight = *run.weights[index];
      call.report({2 * shape.rows() * weight.n * weight.k, weight.bytes()});
    }
  }

 private:
  struct Run {
    Tensor x;
    Tensor residual;
    NormArgs norm;
    WeightPtr weights[LinearArgs::kMostParts];
    void* outputs[LinearArgs::kMostParts] = {};
  };

  bool has_last() const { return weights_.size() > parts_; }
  bool has_several_outputs() const { return parts_ > 1 && !fixed_.gated; }

  // Adds one of the equal `shares` of a weight's columns, and its bias.
  void add_part(const Node& node, const KernelChoice& choice, size_t input, int shares, int index,
                JoinedBias& joined) {
    const bool k_first = std::ranges::count(node.list("transposed"), input) == 0;
    const Range columns = share(view_matrix(node.input(input), k_first).n, shares, index);
    add_float_weight(node, choice, input,
                     [=](const Tensor& matrix) { return view_matrix(matrix, k_first).only_rows(columns); });
    Tensor bias = node.input(input + 1);
    if (bias) bias.data = advance(bias.data, type_, columns.begin);
    joined.append(bias, columns.size(), type_);
  }

  LinearArgs first_step(const Run& run, const Tensor& x) const {
    LinearArgs args = fixed_;
    args.x = x;
    args.parts = {run.weights, parts_};
    args.bias = bias_.tensor();
    return args;
  }

  void run_rows(const Run& run, Range rows, const Executor& executor) const {
    const auto first_row = [&](void* all, int64_t width) { return advance(all, type_, rows.begin * width); };
    Tensor x = rows_of(run.x, rows);
    Buffer<float> normed;
    if (norm_) {
      NormArgs norm = run.norm;
      if (!gives_norm_) normed = Buffer<float>(x.shape.count());
      norm.x = x;
      norm.y = gives_norm_ ? first_row(norm.y, x.shape[1]) : normed.data();
      norm_->run(norm, executor);
      x.data = norm.y;
    }
    LinearArgs args = first_step(run, x);
    Buffer<float> hidden;
    if (has_last()) {
      const Shape shape = {rows.size(), run.weights[0]->n};
      hidden = Buffer<float>(shape.count());
      args.y = hidden.data();
      kernel_->run(args, executor);
      args = {};
      args.x = {type_, shape, hidden.data()};
      args.parts = {run.weights + parts_, 1};
      args.bias = last_bias_.tensor();
      args.compute = fixed_.compute;
    }
    void* outputs[LinearArgs::kMostParts];
    if (has_several_outputs()) {
      for (size_t part = 0; part < parts_; ++part)
        outputs[part] = first_row(run.outputs[part], run.weights[part]->n);
      args.part_outputs = {outputs, parts_};
    }
    args.y = first_row(run.outputs[0], args.parts[0]->n);
    args.residual = adds_norm_ ? x : rows_of(run.residual, rows);
    kernel_->run(args, executor);
  }

  const DType type_;
  const bool adds_norm_;
  const bool gives_norm_;
  size_t parts_;  // the weights of the first step
  JoinedBias bias_;
  JoinedBias last_bias_;
  std::unique_ptr<NormKernel> norm_;
  float epsilon_;
};

OpDef make_op(const char* type) {
  OpDef op = {.domain = kOnnx,
              .type = type,
              .inputs = {{"x", kFloats}, {"weight", kFloats}},
              .outputs = {{"y", kFloats}},
              // `transposed` lists the inputs that are stored [N, K].
              .attributes = {{"transposed", Integers{}},
                             {"activation", "none"},
                             {"gating", 0},
                             {"epsilon", 0.0f},
                             {"adds_norm", 0}},
              .adapter = factory_of<Layer>};
  for (const char* name : {"bias", "weight_2", "bias_2", "weight_3", "bias_3", "last_weight", "last_bias",
                           "residual", "norm_scale", "norm_bias"})
    op.inputs.push_back({name, kFloats, true});
  for (const char* name : {"y_2", "y_3", "normed"}) op.outputs.push_back({name, kFloats, true});
  return op;
}

}  // namespace

const OpDef& op(bool gemm) {
  static const OpDef ops[] = {make_op("MatMul"), make_op("Gemm")};
  return ops[gemm];
}

}  // namespace catlass::layer
