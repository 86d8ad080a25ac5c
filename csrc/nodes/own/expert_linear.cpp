#include <cmath>

#include "nodes/experts_adapter.h"
#include "nodes/own/shared.h"

namespace catlass {
namespace {

enum : size_t { kX, kExperts, kWeight, kMix = 5, kResidual, kUp, kBias = 10 };

class ExpertLinear final : public ExpertsAdapter {
 public:
  ExpertLinear(const Node& node, const KernelChoice& choice)
      : ExpertsAdapter(choice, node.integer("num_experts")) {
    if (node.input(kResidual) && !node.input(kMix)) fail("residual needs mix");
    fixed_.activation = read_activation(node);
    fixed_.gated = bool(node.input(kUp));
    if (!fixed_.gated && (node.input(kUp + 1) || node.input(kUp + 2)))
      fail("there are scales or zero points for weight_2, but no weight");
    const float alpha = node.real("alpha"), beta = node.real("beta"), limit = node.real("limit");
    if (alpha != 1 || beta != 0 || limit != 0) {
      if (!fixed_.gated || fixed_.activation != Activation::kSilu)
        fail("alpha, beta and limit need weight_2 and the activation silu");
      if (!(limit >= 0)) fail("attribute limit is ", limit, ", but must be positive, or 0 for none");
      fixed_.clamped = {alpha, beta, limit > 0 ? limit : INFINITY};
    }
    const auto view = [view_of = linear_weight_view(node), count = count_](const auto&... tensors) {
      const WeightView all = view_of(tensors...);
      if (all.n % count != 0)
        fail("the weight has ", all.n, " rows, which ", count, " experts cannot share evenly");
      return all;
    };
    for (const size_t first : {kWeight, kUp}) {
      if (node.input(first)) add_experts(node, {first, first + 1, first + 2}, view);
      fixed_.compute = std::max(fixed_.compute, read_compute(node, first, choice.options));
    }
  }

  void run(const Call& call) const override {
    const Tensor experts = call.input(kExperts), mix = call.input(kMix), residual = call.input(kResidual);
    WeightPtr weights[2];
    for (size_t part = 0; part < weights_.size(); ++part) weights[part] = weights_[part].get(call);
    LinearArgs all = fixed_;
    all.x = call.input(kX);
    all.parts = {weights, weights_.size()};
    const int64_t width = all.check()[-1];
    check_shapes(all.x, experts, mix, residual, width);
    all.bias = call.input(kBias);
    require_shape("bias", all.bias, {count_, all.gated ? 2 * width : width});
    Shape shape = mix ? experts.shape.with(-1, width) : experts.shape;
    if (!mix) shape.append(width);
    all.y = call.output(0, shape);
    mix ? multiply_and_mix(call, all, experts, mix, residual)
        : multiply_all(call, all, experts, experts.shape[-1]);
  }

 private:
  static void check_shapes(const Tensor& x, const Tensor& experts, const Tensor& mix, const Tensor& residual,
                           int64_t width) {
    if (experts.shape.rank() == 0) fail("experts has no axis, but needs [..., S]");
    Shape wanted = mix ? experts.shape : experts.shape.with(-1, x.shape[-1]);
    if (mix) wanted.append(x.shape[-1]);
    if (x.shape != wanted)
      fail("x has shape ", x.shape, ", but experts of shape ", experts.shape, " need ", wanted);
    if (mix && mix.shape != experts.shape)
      fail("mix has shape ", mix.shape, ", but needs that of experts, ", experts.shape);
    if (residual && residual.shape != experts.shape.with(-1, width))
      fail("residual has shape ", residual.shape, ", but needs the output's, ",
           experts.shape.with(-1, width));
  }
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, kExperts);
  const int64_t count = node.integer("num_experts");
  if (!extents || extents->empty() || node.input(kWeight).shape.rank() == 0 || count < 1) return {};
  if (node.input(kMix)) extents->pop_back();
  extents->push_back(Extent{kWeight, 0}.in_runs(node, count));
  return {{DType::kFloat32, *extents}};
}

}  // namespace

OpDef expert_linear_op() {
  const std::vector<Port> tokens = {{"x", kFloat32}, {"experts", {DType::kInt64}}};
  const std::vector<Port> mixing = {{"mix", kFloat32, true}, {"residual", kFloat32, true}};
  const std::vector<Port> bias = {{"bias", kFloat32, true}};
  return {.domain = kDomain,
          .type = "ExpertLinear",
          .inputs = tokens + weight_ports("", false) + mixing + weight_ports("_2", true) + bias,
          .outputs = {{"y", kFloat32}},
          .attributes = {{"num_experts", 0, true},
                         {"k", 0, true},
                         {"block_size", 32},
                         {"compute", "int8"},
                         {"activation", "none"},
                         {"alpha", 1.0f},
                         {"beta", 0.0f},
                         {"limit", 0.0f}},
          .adapter = factory_of<ExpertLinear>,
          .infer = infer};
}

}  // namespace catlass
