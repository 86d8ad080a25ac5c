// Attention over a cache that another node has filled.
#include "nodes/own/decoder_attention.h"

namespace catlass {
namespace {

enum : size_t { kQ, kKey, kValue, kMask, kTable, kQLens, kKvLens, kFrequencies };

class SharedAttention final : public DecoderAttention {
 public:
  SharedAttention(const Node& node, const KernelChoice& choice) : DecoderAttention(node, choice) {
    for (const size_t index : {kTable, kQLens, kKvLens}) {
      if (bool(node.input(index)) == bool(node.input(kMask)))
        fail("it needs either attention_mask, or block_table with q_lens and kv_lens");
    }
    if (node.input(kMask) && (node.input(kPositions) || node.input(kParents)))
      fail("positions and parents go with block_table, but the node has attention_mask");
  }

  void run(const Call& call) const override {
    const Tensor q = call.input(kQ), keys = call.input(kKey), values = call.input(kValue);
    if (const Tensor mask = call.input(kMask)) {
      AttentionArgs args = read_padded(q, keys, values, mask, /*appends=*/false);
      rotation_.apply(call.input(kFrequencies), call.memory(), args);
      args.q = Heads::token_major(q, args.head_size);
      args.k = Heads::head_major(keys);
      args.v = Heads::head_major(values);
      return attend(call, args);
    }
    AttentionArgs args = measure_paged(q, keys, values, /*appends=*/false);
    PagedBatch batch(call.input(kTable), call.input(kQLens), call.input(kKvLens), q.shape[0], keys.shape[0],
                     keys.shape[2]);
    place_tokens(call, batch, call.input(kFrequencies), args);
    args.q = batch.by_token(q.data, q.dtype, args.head_size, q.shape[1]);
    args.k = pages_of(keys);
    args.v = pages_of(values);
    attend(call, args);
  }

 private:
  void attend(const Call& call, AttentionArgs& args) const {
    args.y = args.q;
    args.y.data = call.output(0, call.input(kQ).shape);
    kernel_->run(args, call);
    call.report(args.cost());
  }
};

}  // namespace

OpDef shared_attention_op() {
  const std::vector<DType> cache = DecoderAttention::cache_types();
  return {.domain = kDomain,
          .type = "SharedAttention",
          .inputs = {{"q", kFloat32},
                     {"key", cache},
                     {"value", cache},
                     {"attention_mask", {DType::kInt64}, true},
                     {"block_table", {DType::kInt32}, true},
                     {"q_lens", {DType::kInt64}, true},
                     {"kv_lens", {DType::kInt64}, true},
                     {"frequencies", kFloat32, true},
                     {"positions", {DType::kInt64}, true},
                     {"parents", {DType::kInt64}, true}},
          .outputs = {{"y", kFloat32}},
          .attributes = DecoderAttention::attributes(),
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<SharedAttention>,
          .infer = infer_like<kQ>};
}

}  // namespace catlass
