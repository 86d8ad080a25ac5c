#include "nodes/linear_adapter.h"
#include "nodes/lora.h"
#include "nodes/own/shared.h"

namespace catlass {
namespace {

enum : size_t { kX = 0, kBias = 4, kResidual = 5 };
constexpr size_t kWeights[] = {1, 6, 9};

class QuantLinear final : public LinearAdapter {
 public:
  QuantLinear(const Node& node, const KernelChoice& choice) : LinearAdapter(choice), name_(node.name) {
    for (const size_t first : kWeights) {
      if (node.input(first)) {
        add_weight(node, {first, first + 1, first + 2}, linear_weight_view(node));
      } else if (node.input(first + 1) || node.input(first + 2)) {
        fail("there are scales or zero points for input ", first, ", but no weight");
      }
      fixed_.compute = std::max(fixed_.compute, read_compute(node, first, choice.options));
    }
    fixed_.activation = read_activation(node);
    fixed_.gated = node.flag("gated");
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX);
    if (selected_loras().empty()) return multiply(call, x, call.input(kBias), call.input(kResidual));
    const LoraTerm term(name_, x, fixed_.compute, call);
    multiply(call, x, call.input(kBias), call.input(kResidual), term.empty() ? nullptr : &term);
  }

 private:
  const LoraKey name_;
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, kX);
  if (!extents) return {};
  int64_t columns = 0;
  for (const size_t first : kWeights) {
    const StaticInput& weight = node.input(first);
    if (!weight || columns < 0) continue;
    const bool known = weight.has_shape && weight.shape[0] >= 0 && weight.shape[0] <= kMaxMatrixSide;
    columns = known ? columns + weight.shape[0] : -1;
  }
  extents->back() = {.size = columns > 0 && node.integer("gated") ? columns / 2 : columns};
  return {{DType::kFloat32, *extents}};
}

}  // namespace

OpDef quant_linear_op() {
  const std::vector<Port> x = {{"x", kFloat32}};
  const std::vector<Port> addends = {{"bias", kFloat32, true}, {"residual", kFloat32, true}};
  return {
      .domain = kDomain,
      .type = "QuantLinear",
      .inputs = x + weight_ports("", false) + addends + weight_ports("_2", true) + weight_ports("_3", true),
      .outputs = {{"y", kFloat32}},
      .attributes =
          {{"k", 0, true}, {"block_size", 32}, {"compute", "int8"}, {"activation", "none"}, {"gated", 0}},
      .adapter = factory_of<QuantLinear>,
      .infer = infer};
}

}  // namespace catlass
