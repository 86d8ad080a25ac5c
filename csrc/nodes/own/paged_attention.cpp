// The decoder ops that write to a pool of pages.
#include "nodes/own/decoder_attention.h"

namespace catlass {
namespace {

// The pool as an output, with the past in it. Bound to its input, it is not copied.
void* updated_pool(const Call& call, size_t output, const Tensor& past) {
  void* present = call.output(output, past.shape);
  if (present != past.data) call.memory().copy(present, past.data, past.shape.count() * size_of(past.dtype));
  return present;
}

class PagedAttention final : public DecoderAttention {
 public:
  enum : size_t { kQkv, kPastKey, kPastValue, kTable, kQLens, kKvLens, kFrequencies, kSinks };

  using DecoderAttention::DecoderAttention;

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv), past_key = call.input(kPastKey), past_value = call.input(kPastValue);
    const Shape& pool = past_key.shape;
    AttentionArgs args = measure_paged(qkv, past_key, past_value, /*appends=*/true);
    PagedBatch batch(call.input(kTable), call.input(kQLens), call.input(kKvLens), qkv.shape[0], pool[0],
                     pool[2]);
    place_tokens(call, batch, call.input(kFrequencies), args);
    std::vector<float> sinks;
    args.set_sinks(call.input(kSinks), sinks);

    const int64_t size = args.head_size;
    const auto from_head = [&](int64_t head) {
      return batch.by_token(advance(qkv.data, qkv.dtype, head * size), qkv.dtype, size, qkv.shape[1]);
    };
    const auto pages = [&](size_t output, const Tensor& past) {
      return pages_of({past.dtype, pool, updated_pool(call, output, past)});
    };
    args.q = from_head(0);
    args.y =
        batch.by_token(call.output(0, {qkv.shape[0], q_heads_ * size}), qkv.dtype, size, q_heads_ * size);
    args.k = pages(1, past_key);
    args.v = pages(2, past_value);
    PagedBatch::append(from_head(q_heads_), from_head(q_heads_ + args.kv_heads), args);
    kernel_->run(args, call);
    call.report(args.cost());
  }

  static std::vector<OutputRule> infer(const Node& node) {
    const StaticInput& past = node.input(kPastKey);
    if (node.input(kQkv).shape.rank() != 2 || past.shape.rank() != 4) return {};
    const OutputRule present = {past.dtype, *extents_of(node, kPastKey)};
    return {{DType::kFloat32, {{kQkv, 0}, output_width(node)}}, present, present};
  }
};

// Two appends: the rotary and the latent part of each key go to the pools, and those of each query to
// outputs.
class LatentAppend final : public Adapter {
 public:
  enum : size_t { kQ, kKv, kLatentPool, kRopePool, kTable, kQLens, kKvLens, kFrequencies, kPositions };

  LatentAppend(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<AttentionKernel>()), rotation_(node), heads_(node.integer("num_heads")) {
    require_same_type(node, {kLatentPool, kRopePool});
    if (heads_ < 1) fail("attribute num_heads is ", heads_, ", but must be positive");
  }

  void run(const Call& call) const override {
    const Tensor q = call.input(kQ), kv = call.input(kKv), latents = call.input(kLatentPool),
                 ropes = call.input(kRopePool);
    check_shapes(q.shape, kv.shape, latents.shape, ropes.shape);
    const int64_t tokens = q.shape[0], latent = latents.shape[3], rope = ropes.shape[3];
    const int64_t q_size = q.shape[1] / heads_, plain = q_size - rope;
    const DType type = latents.dtype;
    PagedBatch batch(call.input(kTable), call.input(kQLens), call.input(kKvLens), tokens, latents.shape[0],
                     latents.shape[1]);
    const auto part = [&](const Tensor& from, int64_t first) {
      return batch.by_token(advance(from.data, from.dtype, first), from.dtype, q_size, from.shape[1]);
    };
    AttentionArgs args;
    args.q_heads = heads_;
    args.kv_heads = 1;
    args.head_size = rope;
    args.value_size = latent;
    batch.describe(0, args);
    rotation_.apply(call.input(kFrequencies), call.memory(), args,
                    per_token("positions", call.input(kPositions), tokens));
    args.k = {updated_pool(call, 3, ropes), type, 0, 0, rope};
    args.v = {updated_pool(call, 2, latents), type, 0, 0, latent};
    PagedBatch::append(part(kv, latent), part(kv, 0), args);
    kernel_->run(args, call);

    for (Sequence& sequence : args.sequences) {
      sequence.pages = nullptr;
      sequence.append_slot = 0;
    }
    args.kv_heads = heads_;
    args.value_size = plain;
    args.k = batch.by_token(call.output(1, {tokens, heads_, rope}), type, rope, heads_ * rope);
    args.v = batch.by_token(call.output(0, {heads_, tokens, plain}), type, tokens * plain, plain);
    PagedBatch::append(part(q, plain), part(q, 0), args);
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

  std::unique_ptr<AttentionKernel> kernel_;
  Rotation rotation_;
  int64_t heads_;
};

}  // namespace

OpDef paged_attention_op() {
  const std::vector<DType> cache = DecoderAttention::cache_types();
  return {.domain = kDomain,
          .type = "PagedAttention",
          .inputs = {{"qkv", kFloat32},
                     {"past_key", cache},
                     {"past_value", cache},
                     {"block_table", {DType::kInt32}},
                     {"q_lens", {DType::kInt64}},
                     {"kv_lens", {DType::kInt64}},
                     {"frequencies", kFloat32, true},
                     {"sinks", kFloat32, true},
                     {"positions", {DType::kInt64}, true},
                     {"parents", {DType::kInt64}, true}},
          .outputs = {{"y", kFloat32}, {"present_key", cache}, {"present_value", cache}},
          .attributes = DecoderAttention::attributes(),
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<PagedAttention>,
          .infer = PagedAttention::infer};
}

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
      .attributes = {{"num_heads", int64_t{0}, true},
                     {"rotary_interleaved", int64_t{0}},
                     {"rotary_scale", 1.0f}},
      .kernels = kernel_names<AttentionKernel>,
      .create = make_adapter<LatentAppend>,
      .infer = LatentAppend::infer};
}

}  // namespace catlass
