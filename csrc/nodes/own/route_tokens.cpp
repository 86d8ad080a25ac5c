#include "nodes/op_def.h"

namespace catlass {
namespace {

class RouteTokens final : public KernelAdapter<RouterKernel> {
 public:
  RouteTokens(const Node& node, const KernelChoice& choice) : KernelAdapter(choice) {
    fixed_.top_k = node.integer("top_k");
    fixed_.sigmoid = node.choice("scoring", std::array{"softmax", "sigmoid"}) == 1;
    fixed_.groups = node.integer("groups");
    fixed_.top_groups = node.integer("top_groups");
    fixed_.group_top_k = node.integer("group_top_k");
    fixed_.normalize = node.flag("normalize");
    fixed_.scale = node.real("scale");
  }

  void run(const Call& call) const override {
    RouterArgs args = fixed_;
    args.logits = call.input(0);
    args.bias = call.input(1);
    args.check();
    const Shape shape = args.logits.shape.with(-1, args.top_k);
    args.mix = static_cast<float*>(call.output(0, shape));
    args.chosen = static_cast<int64_t*>(call.output(1, shape));
    kernel_->run(args, call);
  }

 private:
  RouterArgs fixed_;
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, 0);
  if (!extents || extents->empty()) return {};
  extents->back() = {.size = std::max<int64_t>(node.integer("top_k"), -1)};
  return {{DType::kFloat32, *extents}, {DType::kInt64, *extents}};
}

}  // namespace

OpDef route_tokens_op() {
  return {.domain = kDomain,
          .type = "RouteTokens",
          .inputs = {{"logits", kFloat32}, {"bias", kFloat32, true}},
          .outputs = {{"mix", kFloat32}, {"experts", {DType::kInt64}}},
          .attributes = {{"top_k", 0, true},
                         {"scoring", "softmax"},
                         {"normalize", 1},
                         {"scale", 1.0f},
                         {"groups", 1},
                         {"top_groups", 1},
                         {"group_top_k", 1}},
          .adapter = factory_of<RouteTokens>,
          .infer = infer};
}

}  // namespace catlass
