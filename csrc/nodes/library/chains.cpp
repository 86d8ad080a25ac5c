// A grouped MxMatmul together with the ops that read its result. ep/patterns/chains.cpp finds such groups.
#include "nodes/library/mx_matmul.h"

namespace catlass {
namespace {

// These follow MxMatmul's own inputs.
enum : size_t { kLogit = MxProduct::kInputs, kRowIndex, kShared, kRoutingGroups };

class ChainAdapter : public MxProduct {
 protected:
  ChainAdapter(const Node& node, const KernelChoice& choice)
      : MxProduct(node, choice.helper<ProductKernel>()) {}

  // Y as a tensor, for a chain that the kernel cannot run as one.
  Buffer<float> multiply_apart(const Call& call, PairedOperands& operands) const {
    Buffer<float> y(operands.y_shape().count());
    multiply_into(call, operands, y.data(), DType::kFloat32);
    return y;
  }
};

class GatedMxMatmul final : public ChainAdapter {
 public:
  GatedMxMatmul(const Node& node, const KernelChoice& choice)
      : ChainAdapter(node, choice),
        gate_(choice.helper<GateKernel>()),
        quantizer_(choice.helper<QuantizeKernel>()),
        rounding_(read_out_type(node, DType::kBfloat16, kFloats)),
        element_(read_packed_type(node, "elem", kFp8 + std::vector{DType::kFloat4E2M1})) {}

  void run(const Call& call) const override {
    PairedOperands operands = operands_of(call);
    const Shape& shape = operands.y_shape();
    if (shape[-1] % 2) fail("the product has shape ", shape, ", but SwiGlu needs an even last axis");
    const int64_t rows = shape.rows(), width = shape[-1] / 2;
    Shape scale_shape = shape.with(-1, ceil_div(width, 2 * kMxBlock));
    scale_shape.append(2);
    const int64_t row_bytes = ceil_div(width, 8 / bits_of(element_));
    auto* codes = static_cast<uint8_t*>(call.output(0, shape.with(-1, row_bytes)));
    auto* scales = static_cast<uint8_t*>(call.output(1, scale_shape));
    if (shape.count() == 0) return;
    if (const Chain chain = GatedQuantize{width, rounding_, element_, codes, scales};
        multiply_chained(call, operands, chain)) {
      // Rows past the last group are zeros, whose codes and scales are zeros too.
      const int64_t used = operands.used_rows();
      std::fill(codes + used * row_bytes, codes + rows * row_bytes, 0);
      return std::fill(scales + used * width / kMxBlock, scales + rows * width / kMxBlock, 0);
    }
    const auto y = multiply_apart(call, operands);
    const Buffer<char> gated(rows * width * size_of(rounding_));
    gate_->run({y.data(), y.data() + width, DType::kFloat32, rows, width, 2 * width, Activation::kSilu,
                gated.data(), rounding_},
               call);
    quantizer_->run(
        {QuantizeArgs::Mode::kMx, gated.data(), rounding_, rows, width, codes, scales, nullptr, element_},
        call);
  }

 private:
  std::unique_ptr<GateKernel> gate_;
  std::unique_ptr<QuantizeKernel> quantizer_;
  DType rounding_, element_;
};

class RoutedMxMatmul final : public ChainAdapter {
 public:
  RoutedMxMatmul(const Node& node, const KernelChoice& choice)
      : ChainAdapter(node, choice), router_(choice.helper<RoutingKernel>()) {
    fixed_.batch = node.integer("batch");
    fixed_.shared_weight = node.real("shared_weight");
    fixed_.shared_offset = node.input(kShared) ? node.integer("shared_offset") : 0;
  }

  void run(const Call& call) const override {
    PairedOperands operands = operands_of(call);
    RoutingArgs args = fixed_;
    args.x = {DType::kFloat32, operands.y_shape(), nullptr};
    args.logit = call.input(kLogit);
    args.row_index = call.input(kRowIndex);
    args.shared = call.input(kShared);
    args.used = call.input(kRoutingGroups) ? operands.used_rows() : args.x.shape[0];
    args.check();
    args.y = static_cast<float*>(call.output(0, {args.batch, args.width()}));
    if (args.batch == 0 || args.width() == 0) return;
    RoutingArgs shared_only = args;
    shared_only.used = 0;
    router_->run(shared_only, call);
    // A row past the last group adds its logit times zero, which matters if that logit is not finite.
    if (args.used == operands.used_rows() && multiply_chained(call, operands, Routed{args})) return;
    const auto y = multiply_apart(call, operands);
    args.x.data = y.data();
    router_->run(args, call);
  }

 private:
  std::unique_ptr<RoutingKernel> router_;
  RoutingArgs fixed_;
};

// It has the name, the outputs and the kernels of its last op.
template <class Concrete>
OpDef chain_op(const OpDef& last) {
  OpDef chain = mx_matmul_op();
  std::erase_if(chain.attributes,
                [](const AttributeDef& def) { return def.name == std::string_view("variant"); });
  chain.type = last.type;
  chain.outputs = last.outputs;
  chain.inputs.insert(chain.inputs.end(), last.inputs.begin() + 1, last.inputs.end());
  for (const AttributeDef& def : last.attributes) {
    if (!std::ranges::count(chain.attributes, std::string_view(def.name), &AttributeDef::name))
      chain.attributes.push_back(def);
  }
  chain.adapter = {last.adapter.kernels, make_adapter<Concrete>};
  chain.infer = nullptr;
  return chain;
}

}  // namespace

const OpDef& gated_mx_matmul_op() {
  static const OpDef op = chain_op<GatedMxMatmul>(mx_quant_op());
  return op;
}

const OpDef& routed_mx_matmul_op() {
  static const OpDef op = chain_op<RoutedMxMatmul>(finalize_routing_op());
  return op;
}

}  // namespace catlass
