#include "nodes/op_def.h"

namespace catlass {
namespace {

class EncoderAttention final : public KernelAdapter<AttentionKernel> {
 public:
  EncoderAttention(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), heads_(node.integer("num_heads")), scale_(node.real("scale")) {
    if (heads_ < 1) fail("attribute num_heads is ", heads_, ", but must be positive");
  }

  void run(const Call& call) const override {
    const Tensor qkv = call.input(0);
    if (qkv.shape.rank() != 2 || qkv.shape[1] % 3 != 0 || qkv.shape[1] / 3 % heads_ != 0)
      fail("qkv has shape ", qkv.shape, ", but needs [tokens, 3 * ", heads_, " * head size]");
    const int64_t width = qkv.shape[1] / 3;
    AttentionArgs args;
    args.q_heads = args.kv_heads = heads_;
    args.head_size = args.value_size = width / heads_;
    args.check_heads();
    args.set_scale(scale_);
    const TokenRuns tokens = TokenRuns::ragged(call.input(1), qkv.shape[0]);
    std::vector<int64_t> starts, y_starts;
    for (int64_t index = 0; index < tokens.sequences(); ++index) {
      for (const Range& rows : tokens.of(index)) {
        args.sequences.emplace_back().visible.assign(rows.size(), {0, rows.size()});
        args.queries = std::max(args.queries, rows.size());
        starts.push_back(rows.begin * 3 * width);
        y_starts.push_back(rows.begin * width);
      }
    }
    const auto part = [&](int64_t index) {
      return Heads{const_cast<void*>(advance(qkv.data, qkv.dtype, index * width)),
                   qkv.dtype,
                   0,
                   args.head_size,
                   3 * width,
                   starts.data()};
    };
    args.y = {call.output(0, qkv.shape.with(1, width)), qkv.dtype, 0, args.head_size, width, y_starts.data()};
    if (args.sequences.empty()) return;
    args.q = part(0);
    args.k = part(1);
    args.v = part(2);
    run_and_report(args, call);
  }

 private:
  int64_t heads_;
  float scale_;
};

std::vector<OutputRule> infer(const Node& node) {
  if (node.input(0).shape.rank() != 2) return {};
  return {{DType::kFloat32, {{0, 0}, Extent{0, 1}.in_runs(node, 3)}}};
}

}  // namespace

OpDef encoder_attention_op() {
  return {.domain = kDomain,
          .type = "EncoderAttention",
          .inputs = {{"qkv", kFloat32}, {"q_lens", {DType::kInt64}}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"num_heads", 0, true}, {"scale", 0.0f}},
          .adapter = factory_of<EncoderAttention>,
          .infer = infer};
}

}  // namespace catlass
