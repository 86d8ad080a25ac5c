#include "nodes/own/rotation.h"
#include "ops/paged_batch.h"

namespace catlass {
namespace {

// Uses the attention kernel's append step twice: to write the keys' rotary and latent parts to the pools, and
// to write the queries' two parts to the outputs.
class LatentAppend final : public KernelAdapter<AttentionKernel> {
 public:
  enum : size_t { kQ, kKv, kLatentPool, kRopePool, kTable, kQLens, kKvLens, kFrequencies, kPositions };

  LatentAppend(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), rotation_(node), heads_(node.integer("num_heads")) {
    require_same_type(node, {kLatentPool, kRopePool});
    if (heads_ < 1) fail("attribute num_heads is ", heads_, ", but must be positive");
  }

  void run(const Call& call) const override {
    const Tensor q = call.input(kQ), kv = call.input(kKv), latents = call.input(kLatentPool),
                 ropes = call.input(kRopePool);
    check_shapes(q.shape, kv.shape, latents.shape, ropes.shape);
    const int64_t tokens = q.shape[0];
    const int64_t latent = latents.shape[3];
    const int64_t rope = ropes.shape[3];
    const int64_t q_size = q.shape[1] / heads_;
    const int64_t plain = q_size - rope;
    const DType type = latents.dtype;
    PagedBatch batch(call.input(kTable), call.input(kQLens), call.input(kKvLens), tokens, latents.shape[0],
                     latents.shape[1]);
    AttentionArgs args;
    args.q_heads = heads_;
    args.kv_heads = 1;
    args.head_size = rope;
    args.value_size = latent;
    batch.describe(0, args);
    rotation_.apply(call.input(kFrequencies), per_token("positions", call.input(kPositions), tokens), args);
    args.k = {updated_pool(call, 3, ropes), type, 0, 0, rope};
    args.v = {updated_pool(call, 2, latents), type, 0, 0, latent};
    PagedBatch::append(batch.token_major(kv, 0, latent), batch.token_major(kv, 0, 0), args);
    kernel_->run(args, call);

    for (Sequence& sequence : args.sequences) {
      sequence.pages = nullptr;
      sequence.append_slot = 0;
    }
    args.kv_heads = heads_;
    args.value_size = plain;
    args.k = batch.by_token(call.output(1, {tokens, heads_, rope}), type, rope, heads_ * rope);
    args.v = batch.by_token(call.output(0, {heads_, tokens, plain}), type, tokens * plain, plain);
    PagedBatch::append(batch.token_major(q, q_size, plain), batch.token_major(q, q_size, 0), args);
    kernel_->run(args, call);
  }

  static std::vector<OutputRule> infer(const Node& node) {
    const Shape &q = node.input(kQ).shape, &ropes = node.input(kRopePool).shape;
    const int64_t heads = node.integer("num_heads");
    if (q.rank() != 2 || ropes.rank() != 4 || node.input(kLatentPool).shape.rank() != 4 || heads < 1)
      return {};
    const int64_t plain = q[1] < 0 || ropes[3] < 0 ? -1 : std::max<int64_t>(q[1] / heads - ropes[3], -1);
    const DType type = node.input(kLatentPool).dtype;
    return {{type, {{.size = heads}, {kQ, 0}, {.size = plain}}},
            {type, {{kQ, 0}, {.size = heads}, {kRopePool, 3}}},
            {type, *extents_of(node, kLatentPool)},
            {type, *extents_of(node, kRopePool)}};
  }

 private:
  void check_shapes(const Shape& q, const Shape& kv, const Shape& latents, const Shape& ropes) const {
    if (latents.rank() != 4 || ropes.rank() != 4 || latents[2] != 1 || ropes != latents.with(3, ropes[3])) {
      fail("kv_cache and rope_cache have shapes ", latents, " and ", ropes,
           ", but need [pages, page, 1, Dc] and [pages, page, 1, Dr]");
    }
    if (q.rank() != 2 || q[1] % heads_ != 0 || q[1] / heads_ <= ropes[3])
      fail("q has shape ", q, ", but needs [tokens, ", heads_, " * (Dn + ", ropes[3],
           ")] with a positive Dn");
    if (const Shape wanted = {q[0], latents[3] + ropes[3]}; kv != wanted)
      fail("kv has shape ", kv, ", but needs ", wanted);
  }

  Rotation rotation_;
  int64_t heads_;
};

}  // namespace

OpDef latent_append_op() {
  const std::vector<DType> cache = {DType::kFloat32, DType::kFloat16};
  return {
      .domain = kDomain,
      .type = "LatentAppend",
      .inputs = {{"q", kFloat32},
                 {"kv", kFloat32},
                 {"kv_cache", cache},
                 {"rope_cache", cache},
                 {"block_table", {DType::kInt32}},
                 {"q_lens", {DType::kInt64}},
                 {"kv_lens", {DType::kInt64}},
                 {"frequencies", kFloat32},
                 {"positions", {DType::kInt64}, true}},
      .outputs = {{"q_plain", cache}, {"q_rope", cache}, {"new_kv_cache", cache}, {"new_rope_cache", cache}},
      .attributes = {{"num_heads", 0, true}, {"rotary_interleaved", 0}, {"rotary_scale", 1.0f}},
      .adapter = factory_of<LatentAppend>,
      .infer = LatentAppend::infer};
}

}  // namespace catlass
