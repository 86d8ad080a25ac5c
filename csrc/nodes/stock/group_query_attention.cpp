#include "core/scalar.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kQuery, kKey, kValue, kPastKey, kPastValue, kLengths, kTotal, kCos, kSin, kPositions, kBias };

class GroupQueryAttention final : public Adapter {
 public:
  GroupQueryAttention(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<AttentionKernel>()),
        window_(node.integer("local_window_size")),
        scale_(node.real("scale")),
        rotates_(node.integer("do_rotary") == 1) {
    require_same_type(node, {kQuery, kKey, kValue, kPastKey, kPastValue});
    if (node.integer("smooth_softmax") > 0) decline("smooth_softmax is not supported");
    if (node.input(kKey).shape.rank() == 3 && node.input(kKey).shape[1] == 0)
      decline("it only reads another node's cache");
    if (node.real("softcap") < 0) decline("its softcap is negative");
    if (window_ == 0) decline("local_window_size=0 is not supported");
    if (!node.has_output(1) || !node.has_output(2)) decline("it has no present key or value");
    if (rotates_ && !(node.input(kCos) && node.input(kSin)))
      fail("do_rotary is 1, but cos_cache or sin_cache is missing");
    fixed_.q_heads = node.integer("num_heads");
    fixed_.kv_heads = node.integer("kv_num_heads");
    fixed_.softcap = node.real("softcap");
    fixed_.rotary.interleaved = node.integer("rotary_interleaved") == 1;
    fixed_.head_size = fixed_.value_size = 1;
    fixed_.check_heads();
  }

  void run(const Call& call) const override {
    const Tensor query = call.input(kQuery), past_key = call.input(kPastKey),
                 past_value = call.input(kPastValue);
    AttentionArgs args = fixed_;
    Append append = read_new_tokens(call, args);
    const int64_t batch = query.shape[0], total = read_total(call.input(kTotal));
    Shape present = {batch, args.kv_heads, 0, args.head_size};
    if (past_key || past_value) {
      if (past_key.shape.rank() != 4 || past_key.shape.with(2, 0) != present ||
          past_value.shape != past_key.shape) {
        fail("past_key and past_value have shapes ", past_key.shape, " and ", past_value.shape,
             ", but both need [", batch, ", ", args.kv_heads, ", slots, ", args.head_size, "]");
      }
      append.past_k = Heads::head_major(past_key);
      append.past_v = Heads::head_major(past_value);
      append.past_slots = past_key.shape[2];
    }
    append.slots = std::max(append.past_slots, total);
    present = present.with(2, append.slots);
    read_lengths(call.input(kLengths), batch, total, append.past_slots, args);
    if (rotates_) read_rotary(call.input(kCos), call.input(kSin), args);
    args.check_heads();
    args.set_scale(scale_);
    if (const Tensor bias = call.input(kBias)) args.set_mask(bias, batch, total);

    const Shape y_shape = query.shape.with(2, args.q_heads * args.head_size);
    args.y = Heads::token_major({query.dtype, y_shape, call.output(0, y_shape)}, args.head_size);
    args.k = Heads::head_major({query.dtype, present, call.output(1, present)});
    args.v = Heads::head_major({query.dtype, present, call.output(2, present)});
    args.append = append;
    kernel_->run(args, call);
    call.report(args.cost());
  }

 private:
  static Append read_new_tokens(const Call& call, AttentionArgs& args) {
    const Tensor query = call.input(kQuery), key = call.input(kKey), value = call.input(kValue);
    const bool packed = !key && !value;
    const int64_t heads = args.q_heads + (packed ? 2 * args.kv_heads : 0);
    if (query.shape.rank() != 3 || query.shape[2] % heads != 0) {
      fail("query has shape ", query.shape, ", but needs [batch, tokens, ", heads, " x head size]");
    }
    const int64_t size = args.head_size = args.value_size = query.shape[2] / heads;
    const Shape needed = query.shape.with(2, args.kv_heads * size);
    if (!packed && (key.shape != needed || value.shape != needed)) {
      fail("key and value have shapes ", key.shape, " and ", value.shape, ", but both need ", needed);
    }
    args.queries = query.shape[1];
    args.q = Heads::token_major(query, size);
    Append append;
    append.tokens = args.queries;
    append.new_k =
        packed ? Heads::token_major(query, size, args.q_heads * size) : Heads::token_major(key, size);
    append.new_v = packed ? Heads::token_major(query, size, (args.q_heads + args.kv_heads) * size)
                          : Heads::token_major(value, size);
    return append;
  }

  static int64_t read_total(const Tensor& total) {
    if (total.shape.count() != 1)
      fail("total_sequence_length has shape ", total.shape, ", but must be one number");
    return read_index(total.data, total.dtype, 0);
  }

  // A first prompt is padded on the right. After it, each sequence's new tokens end at its own length.
  void read_lengths(const Tensor& lengths, int64_t batch, int64_t total, int64_t past_slots,
                    AttentionArgs& args) const {
    if (lengths.shape.count() != batch)
      fail("seqlens_k has shape ", lengths.shape, ", but needs [", batch, "]");
    if (total < args.queries)
      fail("total_sequence_length is ", total, ", but there are ", args.queries, " new tokens");
    const bool first_prompt = total == args.queries;
    const int64_t lowest = first_prompt ? 0 : args.queries,
                  highest = std::min(total, past_slots + args.queries);
    for (int64_t row = 0; row < batch; ++row) {
      const int64_t length = read_index(lengths.data, lengths.dtype, row) + 1;
      if (length < lowest || length > highest) {
        fail("seqlens_k[", row, "] is ", length - 1, ", but must be from ", lowest - 1, " to ", highest - 1,
             " with ", args.queries, " new tokens, ", past_slots, " past slots and a total length of ",
             total);
      }
      Sequence& sequence = args.sequences.emplace_back();
      sequence.append_slot = first_prompt ? 0 : length - args.queries;
      for (int64_t token = 0; token < args.queries; ++token) {
        sequence.visible.push_back(last_keys(std::min(length, sequence.append_slot + token + 1), window_));
      }
    }
  }

  static void read_rotary(const Tensor& cos, const Tensor& sin, AttentionArgs& args) {
    if (cos.shape.rank() != 2 || sin.shape != cos.shape) {
      fail("cos_cache and sin_cache have shapes ", cos.shape, " and ", sin.shape,
           ", but both need [positions, pairs]");
    }
    Rotary& rotary = args.rotary;
    rotary.pairs = cos.shape[1];
    for (const Sequence& sequence : args.sequences) {
      const int64_t end = sequence.append_slot + args.queries;
      if (end > cos.shape[0])
        fail("a token has position ", end - 1, ", but cos_cache has only ", cos.shape[0], " rows");
      for (int64_t i = sequence.append_slot * rotary.pairs; i < end * rotary.pairs; ++i) {
        rotary.cos.push_back(read_float(cos.data, cos.dtype, i));
        rotary.sin.push_back(read_float(sin.data, sin.dtype, i));
      }
    }
  }

  std::unique_ptr<AttentionKernel> kernel_;
  int64_t window_;
  float scale_;
  bool rotates_;
  AttentionArgs fixed_;
};

}  // namespace

OpDef group_query_attention_op() {
  return {.domain = kMicrosoft,
          .type = "GroupQueryAttention",
          .inputs = {{"query", kFloats},
                     {"key", kFloats, true},
                     {"value", kFloats, true},
                     {"past_key", kFloats, true},
                     {"past_value", kFloats, true},
                     {"seqlens_k", {DType::kInt32}},
                     {"total_sequence_length", {DType::kInt32}},
                     {"cos_cache", kFloats, true},
                     {"sin_cache", kFloats, true},
                     unsupported("position_ids"),
                     {"attention_bias", kFloats, true},
                     unsupported("head_sink"),
                     unsupported("k_scale"),
                     unsupported("v_scale"),
                     unsupported("q_norm_weight"),
                     unsupported("k_norm_weight")},
          .outputs = {{"output", kFloats},
                      {"present_key", kFloats},
                      {"present_value", kFloats},
                      unsupported("output_qk")},
          .attributes = {{"num_heads", int64_t{0}, true},
                         {"kv_num_heads", int64_t{0}, true},
                         {"scale", 0.0f},
                         {"softcap", 0.0f},
                         {"local_window_size", int64_t{-1}},
                         {"do_rotary", int64_t{0}},
                         {"rotary_interleaved", int64_t{0}},
                         {"smooth_softmax", int64_t{-1}},
                         fixed("causal", int64_t{1}),
                         fixed("qk_output", int64_t{0}),
                         fixed("sliding_window_cache", int64_t{0}),
                         fixed("k_quant_type", "NONE"),
                         fixed("v_quant_type", "NONE"),
                         fixed("qk_norm_epsilon", 1e-6f)},
          .kernels = kernel_names<AttentionKernel>,
          .create = make_adapter<GroupQueryAttention>};
}

}  // namespace catlass
