// ONNX's Attention.
#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kQ, kK, kV, kMask, kPastKey, kPastValue, kLengths };

class Attention final : public FloatAttention {
 public:
  Attention(const Node& node, const KernelChoice& choice)
      : FloatAttention(node, choice),
        q_heads_(node.integer("q_num_heads")),
        kv_heads_(node.integer("kv_num_heads")),
        scale_(node.real("scale")),
        softcap_(node.real("softcap")),
        left_(node.integer("left_window_size")),
        right_(node.integer("is_causal") == 1 ? 0 : node.integer("right_window_size")),
        wants_present_{node.has_output(1), node.has_output(2)} {
    if (node.input(kQ).dtype == DType::kFloat32 && !choice.wanted() && !may_round_) {
      decline("the CPU provider is as fast in fp32");
    }
    if (node.has_output(3)) {
      if (!choice.wanted()) decline("its scores are an output, which the CPU provider gives faster");
      const int64_t mode = node.integer("qk_matmul_output_mode");
      if (mode < 0 || mode > 3) fail("qk_matmul_output_mode is ", mode, ", but must be from 0 to 3");
      score_stage_ = static_cast<ScoreStage>(mode);
    }
    if (node.input(kLengths) && node.input(kPastKey)) fail("nonpad_kv_seqlen cannot be used with past_key");
    if (scale_ < 0) decline("its scale is negative");
    if (softcap_ < 0) decline("its softcap is negative");
    require_same_type(node, {kK, kPastKey});
    require_same_type(node, {kV, kPastValue});
    if (node.integer("softmax_precision") == static_cast<int>(DType::kFloat64))
      decline("it asks for a softmax in float64");
    // Opset 23 broadcasts such a mask along the keys, and opset 24 pads it.
    const StaticInput &mask = node.input(kMask), &k = node.input(kK);
    const bool one_key = !node.input(kPastKey) && k.shape.rank() >= 3 && k.shape[-2] == 1;
    if (mask.has_shape && !one_key && (mask.shape.rank() == 0 || mask.shape[-1] == 1))
      decline("its mask has one column");
  }

  void run(const Call& call) const override {
    const Tensor q_tensor = call.input(kQ), mask = call.input(kMask);
    const HeadsInput q("Q", q_tensor, q_heads_), k("K", call.input(kK), kv_heads_),
        v("V", call.input(kV), kv_heads_);
    AttentionArgs args;
    args.softcap = softcap_;
    args.set_sizes(q.shape, k.shape, v.shape);
    args.set_scale(scale_);
    args.q = q.heads;
    args.k = k.heads;
    args.v = v.heads;

    GrowingCache cache;
    const int64_t past = cache.add(call, kPastKey, wants_present_, k, v, args);
    int64_t keys = past + k.shape[2];
    if (mask) {
      // A short mask hides the keys past its end.
      if (mask.shape.rank() > 0 && mask.shape[-1] > 1) keys = std::min(keys, mask.shape[-1]);
      args.set_mask(mask, q.shape[0], keys);
    }

    const bool flat = q_tensor.shape.rank() == 3;
    const Shape shape =
        flat ? q_tensor.shape.with(2, args.q_heads * args.value_size) : q.shape.with(3, args.value_size);
    args.y = HeadsInput("Y", {q_tensor.dtype, shape, call.output(0, shape)}, args.q_heads).heads;
    const int64_t slots = past + k.shape[2];
    add_sequences(call.input(kLengths), q.shape[0], past, slots, keys, args);
    if (score_stage_) {
      const Shape all = q.shape.with(3, slots);
      args.scores = {Heads::head_major({q_tensor.dtype, all, call.output(3, all)}), slots, *score_stage_};
    }
    attend(args, call);
  }

 private:
  // Causal queries follow the past, or end at their sequence's own length if that is given.
  void add_sequences(const Tensor& lengths, int64_t batch, int64_t past, int64_t slots, int64_t keys,
                     AttentionArgs& args) const {
    require_shape("nonpad_kv_seqlen", lengths, {batch});
    for (int64_t row = 0; row < batch; ++row) {
      const int64_t length = lengths ? read_index(lengths.data, lengths.dtype, row) : slots;
      if (length < 0 || length > slots)
        fail("nonpad_kv_seqlen[", row, "] is ", length, ", but must be from 0 to ", slots);
      const int64_t before = lengths ? length - args.queries : past, most = std::min(keys, length);
      Sequence& sequence = args.sequences.emplace_back();
      sequence.append_slot = past;
      for (int64_t query = 0; query < args.queries; ++query) {
        const int64_t position = before + query, reach = slots + args.queries;
        const int64_t end =
            right_ < 0 ? most : std::clamp<int64_t>(position + std::min(right_, reach) + 1, 0, most);
        sequence.visible.push_back(
            {left_ < 0 ? 0 : std::clamp<int64_t>(position - std::min(left_, reach), 0, end), end});
      }
    }
  }

  int64_t q_heads_, kv_heads_;
  float scale_, softcap_;
  int64_t left_, right_;  // how far a query sees to either side; negative for no limit
  bool wants_present_[2];
  std::optional<ScoreStage> score_stage_;
};

}  // namespace

OpDef attention_op() {
  return {.domain = kOnnx,
          .type = "Attention",
          .inputs = {{"Q", kFloats},
                     {"K", kFloats},
                     {"V", kFloats},
                     {"attn_mask", {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBfloat16}, true},
                     {"past_key", kFloats, true},
                     {"past_value", kFloats, true},
                     {"nonpad_kv_seqlen", {DType::kInt64}, true}},
          .outputs = {{"Y", kFloats},
                      {"present_key", kFloats, true},
                      {"present_value", kFloats, true},
                      {"qk_matmul_output", kFloats, true}},
          .attributes = {{"is_causal", 0},
                         {"q_num_heads", 0},
                         {"kv_num_heads", 0},
                         {"left_window_size", -1},
                         {"right_window_size", -1},
                         nonzero("scale", 0.0f),
                         {"softcap", 0.0f},
                         {"softmax_precision", 0},
                         {"qk_matmul_output_mode", 0}},
          .adapter = factory_of<Attention>,
          .first_version = 23,
          .last_version = 25};
}

}  // namespace catlass
