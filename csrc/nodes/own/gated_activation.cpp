#include "nodes/own/shared.h"

namespace catlass {
namespace {

class GatedActivation final : public KernelAdapter<GateKernel> {
 public:
  GatedActivation(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), activation_(read_activation(node)) {}

  void run(const Call& call) const override {
    const Tensor gate = call.input(0), up = call.input(1);
    if (gate.shape != up.shape)
      fail("gate has shape ", gate.shape, " and up ", up.shape, "; they must agree");
    kernel_->run({gate.data, up.data, gate.dtype, 1, gate.shape.count(), 0, activation_,
                  call.output(0, gate.shape), gate.dtype},
                 call);
  }

 private:
  Activation activation_;
};

}  // namespace

OpDef gated_activation_op() {
  return {.domain = kDomain,
          .type = "GatedActivation",
          .inputs = {{"gate", kFloat32}, {"up", kFloat32}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"activation", "silu"}},
          .adapter = factory_of<GatedActivation>,
          .infer = infer_like<0>};
}

}  // namespace catlass
