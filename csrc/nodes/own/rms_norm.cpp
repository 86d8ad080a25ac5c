#include "nodes/op_def.h"

namespace catlass {
namespace {

class RmsNorm final : public KernelAdapter<NormKernel> {
 public:
  RmsNorm(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), epsilon_(node.real("epsilon")), wants_sum_(node.has_output(1)) {
    require_same_type(node, {0, 1});
  }

  void run(const Call& call) const override {
    NormArgs args;
    args.x = call.input(0);
    args.weight = call.input(1);
    args.residual = call.input(2);
    args.epsilon = epsilon_;
    args.check();
    args.y = call.output(0, args.x.shape);
    if (wants_sum_) args.sum = call.output(1, args.x.shape);
    if (args.x.shape.count() > 0) kernel_->run(args, call);
  }

 private:
  float epsilon_;
  bool wants_sum_;
};

class HeadNorm final : public KernelAdapter<NormKernel> {
 public:
  HeadNorm(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), epsilon_(node.real("epsilon")), start_(node.integer("start")) {}

  void run(const Call& call) const override {
    HeadNormArgs args = {call.input(0), call.input(1), epsilon_, start_};
    args.check();
    args.y = static_cast<float*>(call.output(0, args.x.shape));
    if (args.x.shape.count() > 0) kernel_->run(args, call);
  }

 private:
  float epsilon_;
  int64_t start_;
};

std::vector<OutputRule> infer(const Node& node) {
  const auto extents = extents_of(node, 0);
  if (!extents) return {};
  return {{DType::kFloat32, *extents}, {DType::kFloat32, *extents}};
}

}  // namespace

OpDef rms_norm_op() {
  return {.domain = kDomain,
          .type = "RmsNorm",
          .inputs = {{"x", kFloat32}, {"weight", kFloat32}, {"residual", kFloat32, true}},
          .outputs = {{"y", kFloat32}, {"sum", kFloat32, true}},
          .attributes = {{"epsilon", 1e-6f}},
          .adapter = factory_of<RmsNorm>,
          .infer = infer};
}

OpDef head_norm_op() {
  return {.domain = kDomain,
          .type = "HeadNorm",
          .inputs = {{"x", kFloat32}, {"weight", kFloat32}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"epsilon", 1e-6f}, {"start", 0}},
          .adapter = factory_of<HeadNorm>,
          .infer = infer_like<0>};
}

}  // namespace catlass
