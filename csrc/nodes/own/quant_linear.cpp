#include "nodes/linear_adapter.h"
#include "nodes/own/shared.h"

namespace catlass {
namespace {

enum : size_t { kX = 0, kBias = 4, kResidual = 5 };
constexpr size_t kWeights[] = {1, 6, 9};

class QuantLinear final : public LinearAdapter {
 public:
  QuantLinear(const Node& node, const KernelChoice& choice) : LinearAdapter(choice) {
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
    multiply(call, call.input(kX), call.input(kBias), call.input(kResidual));
  }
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
  std::vector<Port> inputs = {{"x", kFloat32}};
  const auto add = [&](const std::vector<Port>& ports) {
    inputs.insert(inputs.end(), ports.begin(), ports.end());
  };
  add(weight_ports("", false));
  add({{"bias", kFloat32, true}, {"residual", kFloat32, true}});
  add(weight_ports("_2", true));
  add(weight_ports("_3", true));
  return {.domain = kDomain,
          .type = "QuantLinear",
          .inputs = inputs,
          .outputs = {{"y", kFloat32}},
          .attributes = {{"k", int64_t{0}, true},
                         {"block_size", int64_t{32}},
                         {"compute", "int8"},
                         {"activation", "none"},
                         {"gated", int64_t{0}}},
          .kernels = kernel_names<LinearKernel>,
          .create = make_adapter<QuantLinear>,
          .infer = infer};
}

}  // namespace catlass
