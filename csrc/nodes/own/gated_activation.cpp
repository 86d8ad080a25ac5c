#include "nodes/own/shared.h"

namespace catlass {
namespace {

class GatedActivation final : public Adapter {
 public:
  GatedActivation(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<GateKernel>()), activation_(read_activation(node)) {}

  void run(const Call& call) const override {
    GateArgs args = {call.input(0), call.input(1), activation_};
    args.check();
    args.y = call.output(0, args.gate.shape);
    kernel_->run(args, call);
  }

 private:
  std::unique_ptr<GateKernel> kernel_;
  Activation activation_;
};

std::vector<OutputRule> infer(const Node& node) {
  const auto extents = extents_of(node, 0);
  if (!extents) return {};
  return {{DType::kFloat32, *extents}};
}

}  // namespace

OpDef gated_activation_op() {
  return {.domain = kDomain,
          .type = "GatedActivation",
          .inputs = {{"gate", kFloat32}, {"up", kFloat32}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"activation", "silu"}},
          .kernels = kernel_names<GateKernel>,
          .create = make_adapter<GatedActivation>,
          .infer = infer};
}

}  // namespace catlass
