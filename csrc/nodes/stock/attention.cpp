// ONNX's Attention.
#include "core/buffer.h"
#include "core/scalar.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kQ, kK, kV, kMask, kPastKey, kPastValue, kLengths };

// An operand's sizes as [batch, heads, tokens, size], however it is stored.
struct Operand {
  Operand(const char* name, const Tensor& tensor, int64_t head_count) {
    if (tensor.shape.rank() == 4) {
      shape = tensor.shape;
      heads = Heads::head_major(tensor);
    } else if (tensor.shape.rank() == 3 && head_count > 0 && tensor.shape[2] % head_count == 0) {
      shape = {tensor.shape[0], head_count, tensor.shape[1], tensor.shape[2] / head_count};
      heads = Heads::token_major(tensor, shape[3]);
    } else {
      fail(name, " has shape ", tensor.shape,
           ", but needs four axes, or three and a number of heads that divides the last");
    }
  }

  Shape shape;
  Heads heads;
};

class Attention final : public Adapter {
 public:
  Attention(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<AttentionKernel>()),
        q_heads_(node.integer("q_num_heads")),
        kv_heads_(node.integer("kv_num_heads")),
        scale_(node.real("scale")),
        softcap_(node.real("softcap")),
        causal_(node.integer("is_causal") != 0),
        wants_present_{node.has_output(1), node.has_output(2)} {
    if (node.input(kQ).dtype == DType::kFloat32 && !choice.wanted()) {
      decline("the CPU provider is as fast in fp32");
    }
    if (node.has_output(3)) {
      if (!choice.wanted()) decline("its scores are an output, which the CPU provider gives faster");
      const int64_t mode = node.integer("qk_matmul_output_mode");
      if (mode < 0 || mode > 3) fail("qk_matmul_output_mode is ", mode, ", but must be from 0 to 3");
      score_stage_ = static_cast<ScoreStage>(mode);
    }
    if (node.input(kLengths) && node.input(kPastKey)) fail("nonpad_kv_seqlen cannot be used with past_key");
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
    const Operand q("Q", q_tensor, q_heads_), k("K", call.input(kK), kv_heads_),
        v("V", call.input(kV), kv_heads_);
    AttentionArgs args;
    args.softcap = softcap_;
    args.set_sizes(q.shape, k.shape, v.shape);
    args.set_scale(scale_);
    args.q = q.heads;
    args.k = k.heads;
    args.v = v.heads;

    Buffer<float> unwanted[2];
    const bool has_past = call.input(kPastKey) || call.input(kPastValue);
    const int64_t past =
        has_past || wants_present_[0] || wants_present_[1] ? add_cache(call, k, v, unwanted, args) : 0;
    int64_t keys = past + k.shape[2];
    if (mask) {
      // A short mask hides the keys past its end.
      if (mask.shape.rank() > 0 && mask.shape[-1] > 1) keys = std::min(keys, mask.shape[-1]);
      args.set_mask(mask, q.shape[0], keys);
    }

    const bool flat = q_tensor.shape.rank() == 3;
    const Shape shape =
        flat ? q_tensor.shape.with(2, args.q_heads * args.value_size) : q.shape.with(3, args.value_size);
    args.y = Operand("Y", {q_tensor.dtype, shape, call.output(0, shape)}, args.q_heads).heads;
    const int64_t slots = past + k.shape[2];
    add_sequences(call.input(kLengths), q.shape[0], past, slots, keys, args);
    if (score_stage_) {
      const Shape all = q.shape.with(3, slots);
      args.scores = {Heads::head_major({q_tensor.dtype, all, call.output(3, all)}), slots, *score_stage_};
    }
    kernel_->run(args, call);
    call.report(args.cost());
  }

 private:
  // Causal queries follow the past, or end at their sequence's own length if that is given.
  void add_sequences(const Tensor& lengths, int64_t batch, int64_t past, int64_t slots, int64_t keys,
                     AttentionArgs& args) const {
    if (lengths && lengths.shape != Shape{batch})
      fail("nonpad_kv_seqlen has shape ", lengths.shape, ", but needs [", batch, "]");
    for (int64_t row = 0; row < batch; ++row) {
      const int64_t length = lengths ? read_index(lengths.data, lengths.dtype, row) : slots;
      if (length < 0 || length > slots)
        fail("nonpad_kv_seqlen[", row, "] is ", length, ", but must be from 0 to ", slots);
      const int64_t before = lengths ? length - args.queries : past, most = std::min(keys, length);
      Sequence& sequence = args.sequences.emplace_back();
      sequence.append_slot = past;
      for (int64_t query = 0; query < args.queries; ++query) {
        sequence.visible.push_back({0, causal_ ? std::clamp<int64_t>(before + query + 1, 0, most) : most});
      }
    }
  }

  // Makes the present outputs the keys and values to attend to. Returns the length of the past.
  int64_t add_cache(const Call& call, const Operand& k, const Operand& v, Buffer<float> (&unwanted)[2],
                    AttentionArgs& args) const {
    const Tensor past_key = call.input(kPastKey), past_value = call.input(kPastValue);
    Append append;
    append.new_k = k.heads;
    append.new_v = v.heads;
    append.tokens = k.shape[2];
    if (past_key || past_value) {
      append.past_slots = past_key.shape.rank() == 4 ? past_key.shape[2] : 0;
      if (past_key.shape != k.shape.with(2, append.past_slots) ||
          past_value.shape != v.shape.with(2, append.past_slots)) {
        fail("past_key and past_value have shapes ", past_key.shape, " and ", past_value.shape,
             ", but must be like ", k.shape, " and ", v.shape, " with one length of their own");
      }
      append.past_k = Heads::head_major(past_key);
      append.past_v = Heads::head_major(past_value);
    }
    append.slots = append.past_slots + append.tokens;
    const auto present = [&](size_t index, const Operand& operand) {
      const Shape shape = operand.shape.with(2, append.slots);
      if (!wants_present_[index]) unwanted[index] = Buffer<float>(shape.count());
      return Heads::head_major(
          {operand.heads.dtype, shape,
           wants_present_[index] ? call.output(index + 1, shape) : unwanted[index].data()});
    };
    args.k = present(0, k);
    args.v = present(1, v);
    args.append = append;
    return append.past_slots;
  }

  std::unique_ptr<AttentionKernel> kernel_;
  int64_t q_heads_, kv_heads_;
  float scale_, softcap_;
  bool causal_;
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
          .attributes = {{"is_causal", int64_t{0}},
                         {"q_num_heads", int64_t{0}},
                         {"kv_num_heads", int64_t{0}},
                         {"scale", 0.0f},
                         {"softcap", 0.0f},
                         {"softmax_precision", int64_t{0}},
                         {"qk_matmul_output_mode", int64_t{0}}},
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<Attention>,
          .first_version = 23,
          .last_version = 24};
}

}  // namespace catlass
