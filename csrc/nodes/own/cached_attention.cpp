#include "nodes/own/decoder_attention.h"

namespace catlass {
namespace {

enum : size_t { kQkv, kPastKey, kPastValue, kMask, kFrequencies, kSinks };

class CachedAttention final : public DecoderAttention {
 public:
  using DecoderAttention::DecoderAttention;

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv), past_key = call.input(kPastKey), past_value = call.input(kPastValue);
    const Tensor mask = call.input(kMask);
    AttentionArgs args = read_padded(qkv, past_key, past_value, mask, /*appends=*/true);
    const int64_t size = args.head_size, slots = mask.shape[1];
    rotation_.apply(call.input(kFrequencies), call.memory(), args);
    std::vector<float> sinks;
    args.set_sinks(call.input(kSinks), sinks);

    const Shape y_shape = qkv.shape.with(2, q_heads_ * size);
    const Shape present = past_key.shape.with(2, std::max(past_key.shape[2], slots));
    args.q = Heads::token_major(qkv, size);
    args.y = Heads::token_major({qkv.dtype, y_shape, call.output(0, y_shape)}, size);
    args.k = Heads::head_major({past_key.dtype, present, call.output(1, present)});
    args.v = Heads::head_major({past_key.dtype, present, call.output(2, present)});
    args.append = {.new_k = Heads::token_major(qkv, size, q_heads_ * size),
                   .new_v = Heads::token_major(qkv, size, (q_heads_ + args.kv_heads) * size),
                   .past_k = Heads::head_major(past_key),
                   .past_v = Heads::head_major(past_value),
                   .tokens = args.queries,
                   .past_slots = past_key.shape[2],
                   .slots = present[2]};
    kernel_->run(args, call);
    call.report(args.cost());
  }
};

std::vector<OutputRule> infer(const Node& node) {
  const StaticInput& past = node.input(kPastKey);
  if (node.input(kQkv).shape.rank() != 3 || past.shape.rank() != 4) return {};
  const OutputRule present = {past.dtype, {{kPastKey, 0}, {kPastKey, 1}, {}, {kPastKey, 3}}};
  return {{DType::kFloat32, {{kQkv, 0}, {kQkv, 1}, DecoderAttention::output_width(node)}}, present, present};
}

}  // namespace

OpDef cached_attention_op() {
  const std::vector<DType> cache = DecoderAttention::cache_types();
  return {.domain = kDomain,
          .type = "CachedAttention",
          .inputs = {{"qkv", kFloat32},
                     {"past_key", cache},
                     {"past_value", cache},
                     {"attention_mask", {DType::kInt64}},
                     {"frequencies", kFloat32, true},
                     {"sinks", kFloat32, true}},
          .outputs = {{"y", kFloat32}, {"present_key", cache}, {"present_value", cache}},
          .attributes = DecoderAttention::attributes(),
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<CachedAttention>,
          .infer = infer};
}

}  // namespace catlass
