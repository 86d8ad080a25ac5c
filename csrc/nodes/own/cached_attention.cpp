#include <cmath>

#include "nodes/op_def.h"

namespace catlass {
namespace {

enum : size_t { kQkv, kPastKey, kPastValue, kMask, kFrequencies };

// Numbers the real tokens of one row of the attention mask. The last `queries` slots are the new ones.
Sequence read_sequence(const int64_t* mask, int64_t slots, int64_t queries, int64_t window) {
  const int64_t past = slots - queries;
  Sequence sequence;
  sequence.append_slot = past;
  sequence.first_slot = std::find(mask, mask + slots, 1) - mask;
  int64_t keys = 0, stray_bits = 0;
  for (int64_t slot = 0; slot < slots; ++slot) stray_bits |= mask[slot] & ~int64_t{1};
  if (stray_bits) {
    const int64_t* wrong =
        std::find_if(mask, mask + slots, [](int64_t value) { return value & ~int64_t{1}; });
    fail("attention_mask holds ", *wrong, " in column ", wrong - mask, ", but may hold only 0 and 1");
  }
  for (int64_t slot = 0; slot < past; ++slot) keys += mask[slot];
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

class CachedAttention final : public Adapter {
 public:
  CachedAttention(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<AttentionKernel>()),
        q_heads_(node.integer("num_heads")),
        window_(node.integer("window")),
        scale_(node.real("scale")),
        softcap_(node.real("softcap")),
        rotary_scale_(node.real("rotary_scale")),
        interleaved_(node.flag("rotary_interleaved")) {
    if (window_ < 0) fail("attribute window is ", window_, ", but must be positive, or 0 for none");
    if (node.input(kPastKey).dtype != node.input(kPastValue).dtype) {
      fail("past_key is ", node.input(kPastKey).dtype, " and past_value ", node.input(kPastValue).dtype,
           "; they must agree");
    }
  }

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv), past_key = call.input(kPastKey), past_value = call.input(kPastValue);
    const Tensor mask = call.input(kMask), frequencies = call.input(kFrequencies);
    AttentionArgs args = measure(qkv, past_key, past_value, mask, frequencies);
    const int64_t batch = qkv.shape[0], size = args.head_size, slots = mask.shape[1];
    for (int64_t row = 0; row < batch; ++row) {
      args.sequences.push_back(
          read_sequence(static_cast<const int64_t*>(mask.data) + row * slots, slots, args.queries, window_));
    }
    if (frequencies) compute_angles(static_cast<const float*>(frequencies.data), args);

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
  // Checks the shapes against each other and takes the sizes from them.
  AttentionArgs measure(const Tensor& qkv, const Tensor& past_key, const Tensor& past_value,
                        const Tensor& mask, const Tensor& frequencies) const {
    const Shape& past = past_key.shape;
    if (qkv.shape.rank() != 3) fail("qkv has shape ", qkv.shape, ", but needs [batch, tokens, width]");
    if (past.rank() != 4 || past[0] != qkv.shape[0] || past_value.shape != past) {
      fail("past_key and past_value have shapes ", past, " and ", past_value.shape, ", but both need [",
           qkv.shape[0], ", KV heads, slots, head size]");
    }
    if (frequencies && frequencies.shape.rank() != 1) {
      fail("frequencies has shape ", frequencies.shape, ", but needs one axis");
    }
    AttentionArgs args;
    args.queries = qkv.shape[1];
    args.q_heads = q_heads_;
    args.kv_heads = past[1];
    args.head_size = args.value_size = past[3];
    args.softcap = softcap_;
    args.rotary.pairs = frequencies ? frequencies.shape[0] : 0;
    args.rotary.interleaved = interleaved_;
    args.check_heads();
    args.set_scale(scale_);
    if (const int64_t width = (q_heads_ + 2 * past[1]) * past[3]; qkv.shape[2] != width) {
      fail("qkv has shape ", qkv.shape, ", but ", q_heads_, " query heads and ", past[1],
           " KV heads of size ", past[3], " need a last axis of ", width);
    }
    if (mask.shape.rank() != 2 || mask.shape[0] != qkv.shape[0] || mask.shape[1] < args.queries) {
      fail("attention_mask has shape ", mask.shape, ", but needs [", qkv.shape[0], ", past tokens + ",
           args.queries, "]");
    }
    if (mask.shape[1] - args.queries > past[2]) {
      fail("attention_mask has shape ", mask.shape, ", which means ", mask.shape[1] - args.queries,
           " past tokens, but the cache holds only ", past[2]);
    }
    return args;
  }

  void compute_angles(const float* frequencies, AttentionArgs& args) const {
    Rotary& rotary = args.rotary;
    rotary.cos.resize(args.sequences.size() * args.queries * rotary.pairs);
    rotary.sin.resize(rotary.cos.size());
    size_t index = 0;
    for (const Sequence& sequence : args.sequences) {
      for (const Range& keys : sequence.visible) {
        const float position = static_cast<float>(std::max<int64_t>(keys.end - 1, 0));
        for (int64_t pair = 0; pair < rotary.pairs; ++pair, ++index) {
          const float angle = position * frequencies[pair];
          rotary.cos[index] = std::cos(angle) * rotary_scale_;
          rotary.sin[index] = std::sin(angle) * rotary_scale_;
        }
      }
    }
  }

  std::unique_ptr<AttentionKernel> kernel_;
  int64_t q_heads_, window_;
  float scale_, softcap_, rotary_scale_;
  bool interleaved_;
};

std::vector<OutputRule> infer(const Node& node) {
  const StaticInput& past = node.input(kPastKey);
  if (node.input(kQkv).shape.rank() != 3 || past.shape.rank() != 4) return {};
  const int64_t width = past.shape[3] < 0 ? -1 : checked_product(node.integer("num_heads"), past.shape[3]);
  const OutputRule present = {past.dtype, {{kPastKey, 0}, {kPastKey, 1}, {}, {kPastKey, 3}}};
  return {{DType::kFloat32, {{kQkv, 0}, {kQkv, 1}, {.size = width}}}, present, present};
}

}  // namespace

OpDef cached_attention_op() {
  const std::vector<DType> cache = {DType::kFloat32, DType::kFloat16};
  return {.domain = kDomain,
          .type = "CachedAttention",
          .inputs = {{"qkv", kFloat32},
                     {"past_key", cache},
                     {"past_value", cache},
                     {"attention_mask", {DType::kInt64}},
                     {"frequencies", kFloat32, true}},
          .outputs = {{"y", kFloat32}, {"present_key", cache}, {"present_value", cache}},
          .attributes = {{"num_heads", int64_t{0}, true},
                         {"scale", 0.0f},
                         {"window", int64_t{0}},
                         {"softcap", 0.0f},
                         {"rotary_interleaved", int64_t{0}},
                         {"rotary_scale", 1.0f}},
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<CachedAttention>,
          .infer = infer};
}

}  // namespace catlass
