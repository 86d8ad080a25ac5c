#include "nodes/own/decoder_attention.h"

namespace catlass {
namespace {

enum : size_t { kQkv, kPastKey, kPastValue, kMask, kFrequencies };

// Each sequence takes memory, even where the tensors are empty.
constexpr int64_t kMaxSequences = 1 << 22;

// Numbers the real tokens of one row of the attention mask. The last `queries` slots are the new ones.
Sequence read_sequence(const int64_t* mask, int64_t slots, int64_t queries, int64_t window) {
  const int64_t past = slots - queries;
  Sequence sequence;
  sequence.append_slot = past;
  sequence.first_slot = std::find(mask, mask + slots, 1) - mask;
  // One pass, since every layer reads the mask anew.
  uint64_t ones = 0, bits = 0;
  for (int64_t slot = 0; slot < slots; ++slot) ones += mask[slot], bits |= mask[slot];
  if (bits > 1) {
    const int64_t* wrong =
        std::find_if(mask, mask + slots, [](int64_t value) { return value & ~int64_t{1}; });
    fail("attention_mask holds ", *wrong, " in column ", wrong - mask, ", but may hold only 0 and 1");
  }
  int64_t keys = static_cast<int64_t>(ones) - std::count(mask + past, mask + slots, 1);
  sequence.visible.reserve(queries);
  for (int64_t slot = past; slot < slots; ++slot) {
    keys += mask[slot];
    sequence.visible.push_back(mask[slot] ? last_keys(keys, window) : Range{keys, keys});
  }
  int64_t end = slots;
  while (end > sequence.first_slot && !mask[end - 1]) --end;
  const bool has_holes = end - sequence.first_slot != keys;
  for (int64_t slot = 0; has_holes && slot < end; ++slot) {
    if (mask[slot]) sequence.slots.push_back(slot);
  }
  return sequence;
}

class CachedAttention final : public DecoderAttention {
 public:
  using DecoderAttention::DecoderAttention;

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv), past_key = call.input(kPastKey), past_value = call.input(kPastValue);
    const Tensor mask = call.input(kMask);
    check_shapes(qkv, past_key, past_value, mask);
    AttentionArgs args = measure(qkv, past_key);
    args.queries = qkv.shape[1];
    const int64_t batch = qkv.shape[0], size = args.head_size, slots = mask.shape[1];
    for (int64_t row = 0; row < batch; ++row) {
      args.sequences.push_back(
          read_sequence(static_cast<const int64_t*>(mask.data) + row * slots, slots, args.queries, window_));
    }
    rotation_.apply(call.input(kFrequencies), call.memory(), args);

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

 private:
  static void check_shapes(const Tensor& qkv, const Tensor& past_key, const Tensor& past_value,
                           const Tensor& mask) {
    const Shape& past = past_key.shape;
    if (qkv.shape.rank() != 3) fail("qkv has shape ", qkv.shape, ", but needs [batch, tokens, width]");
    if (qkv.shape[0] > kMaxSequences)
      fail("qkv has ", qkv.shape[0], " sequences, and the limit is ", kMaxSequences);
    if (past.rank() != 4 || past[0] != qkv.shape[0] || past_value.shape != past) {
      fail("past_key and past_value have shapes ", past, " and ", past_value.shape, ", but both need [",
           qkv.shape[0], ", KV heads, slots, head size]");
    }
    const int64_t queries = qkv.shape[1];
    if (mask.shape.rank() != 2 || mask.shape[0] != qkv.shape[0] || mask.shape[1] < queries) {
      fail("attention_mask has shape ", mask.shape, ", but needs [", qkv.shape[0], ", past tokens + ",
           queries, "]");
    }
    if (mask.shape[1] - queries > past[2]) {
      fail("attention_mask has shape ", mask.shape, ", which means ", mask.shape[1] - queries,
           " past tokens, but the cache holds only ", past[2]);
    }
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
                     {"frequencies", kFloat32, true}},
          .outputs = {{"y", kFloat32}, {"present_key", cache}, {"present_value", cache}},
          .attributes = DecoderAttention::attributes(),
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<CachedAttention>,
          .infer = infer};
}

}  // namespace catlass
