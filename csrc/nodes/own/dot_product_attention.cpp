#include "nodes/op_def.h"

namespace catlass {
namespace {

class DotProductAttention final : public KernelAdapter<AttentionKernel> {
 public:
  DotProductAttention(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), scale_(node.real("scale")), causal_(node.flag("causal")) {}

  void run(const Call& call) const override {
    const Tensor q = call.input(0), k = call.input(1), v = call.input(2), mask = call.input(3);
    AttentionArgs args;
    args.set_sizes(q.shape, k.shape, v.shape);
    const int64_t batch = q.shape[0], keys = k.shape[2];
    args.set_scale(scale_);
    if (mask) args.set_mask(mask, batch, keys);

    const Shape shape = q.shape.with(3, args.value_size);
    args.y = Heads::head_major({q.dtype, shape, call.output(0, shape)});
    if (shape.count() == 0) return;
    args.q = Heads::head_major(q);
    args.k = Heads::head_major(k);
    args.v = Heads::head_major(v);
    Sequence sequence;
    for (int64_t query = 0; query < args.queries; ++query) {
      sequence.visible.push_back({0, causal_ ? std::min(keys, query + 1) : keys});
    }
    args.sequences.assign(batch, sequence);
    run_and_report(args, call);
  }

 private:
  float scale_;
  bool causal_;
};

std::vector<OutputRule> infer(const Node& node) {
  if (node.input(0).shape.rank() != 4 || node.input(2).shape.rank() != 4) return {};
  return {{DType::kFloat32, {{0, 0}, {0, 1}, {0, 2}, {2, 3}}}};
}

}  // namespace

OpDef dot_product_attention_op() {
  return {.domain = kDomain,
          .type = "DotProductAttention",
          .inputs = {{"q", kFloat32},
                     {"k", kFloat32},
                     {"v", kFloat32},
                     {"mask", {DType::kBool, DType::kFloat32}, true}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"scale", 0.0f}, {"causal", 0}},
          .adapter = factory_of<DotProductAttention>,
          .infer = infer};
}

}  // namespace catlass
