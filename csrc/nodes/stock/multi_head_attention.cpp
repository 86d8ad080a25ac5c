#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kQ, kK, kV, kBias, kPadding, kScoreBias, kPastKey, kPastValue };

class MultiHeadAttention final : public FloatAttention {
 public:
  MultiHeadAttention(const Node& node, const KernelChoice& choice)
      : FloatAttention(node, choice),
        heads_(node.integer("num_heads")),
        scale_(node.real("scale")),
        filter_(node.real("mask_filter_value")),
        causal_(node.integer("unidirectional") == 1),
        wants_present_{node.has_output(1), node.has_output(2)} {
    if (!node.input(kK) || !node.input(kV)) decline("its keys and values are packed");
    require_same_type(node, {kQ, kK, kV, kBias, kScoreBias, kPastKey, kPastValue});
    if (node.input(kK).shape.rank() != 3 && (wants_present_[0] || wants_present_[1]))
      decline("it has a present key, and its key may be a cache already");
    if (node.input(kPadding) && node.input(kPadding).shape.rank() == 1 &&
        node.input(kPadding).shape[0] != node.input(kQ).shape[0])
      decline("its key_padding_mask may hold start positions");
  }

  void run(const Call& call) const override {
    const Tensor query = call.input(kQ), bias = call.input(kBias);
    if (query.shape.rank() != 3) fail("query has shape ", query.shape, ", but needs [batch, tokens, width]");
    const int64_t width = query.shape[2];
    std::vector<float> biased[3], mask;
    const auto operand = [&](const char* name, size_t index) {
      return HeadsInput(name, with_bias(call.input(index), bias, index * width, biased[index]), heads_);
    };
    const HeadsInput q = operand("query", kQ), k = operand("key", kK), v = operand("value", kV);
    AttentionArgs args;
    args.set_sizes(q.shape, k.shape, v.shape);
    args.set_scale(scale_);
    args.q = q.heads;
    args.k = k.heads;
    args.v = v.heads;
    GrowingCache cache;
    HeadsInput new_k = k, new_v = v;
    new_k.heads.dtype = new_v.heads.dtype = query.dtype;
    const int64_t past = cache.add(call, kPastKey, wants_present_, new_k, new_v, args),
                  keys = past + k.shape[2];
    if (args.append) args.append->new_k = k.heads, args.append->new_v = v.heads;
    args.sequences.resize(q.shape[0]);
    for (Sequence& sequence : args.sequences) {
      sequence.append_slot = past;
      // As in the CPU provider, a single query sees every key.
      for (int64_t token = 0; token < args.queries; ++token)
        sequence.visible.push_back(
            {0, causal_ && args.queries > 1 ? std::min(past + token + 1, keys) : keys});
    }
    if (const Tensor score_bias = call.input(kScoreBias)) args.set_mask(score_bias, q.shape[0], keys);
    if (const Tensor padding = call.input(kPadding)) add_padding(padding, keys, mask, args);
    const Shape shape = query.shape.with(2, heads_ * args.value_size);
    args.y = Heads::token_major({query.dtype, shape, call.output(0, shape)}, args.value_size);
    attend(args, call);
  }

 private:
  // Keys and values that come with an axis of heads have had their bias.
  static Tensor with_bias(const Tensor& x, const Tensor& bias, int64_t first, std::vector<float>& sum) {
    if (!bias || x.shape.rank() != 3) return x;
    const int64_t width = x.shape[2];
    if (bias.shape.rank() != 1 || bias.shape[0] < first + width)
      fail("bias has shape ", bias.shape, ", but needs an element for each column of query, key and value");
    std::vector<float> widened[2];
    const float *values = as_floats(x, widened[0]), *added = as_floats(bias, widened[1]) + first;
    sum.resize(x.shape.count());
    for (int64_t row = 0; row < std::ssize(sum); row += width) {
      for (int64_t i = 0; i < width; ++i) sum[row + i] = values[row + i] + added[i];
    }
    return {DType::kFloat32, x.shape, sum.data()};
  }

  // Makes one mask of the padding and of any mask that is there.
  void add_padding(const Tensor& padding, int64_t keys, std::vector<float>& sum, AttentionArgs& args) const {
    const int64_t batch = std::ssize(args.sequences);
    const int rank = padding.shape.rank();
    require_shape("key_padding_mask", padding,
                  rank == 1   ? Shape{batch}
                  : rank == 2 ? Shape{batch, keys}
                              : Shape{batch, args.queries, keys});
    const Heads other = args.mask;
    const Shape shape = {batch, other.head_stride ? heads_ : 1,
                         rank == 3 || other.token_stride ? args.queries : 1, keys};
    sum.resize(shape.count());
    for (int64_t row = 0; row < shape.rows(); ++row) {
      const int64_t sequence = row / shape[2] / shape[1], token = row % shape[2];
      const void* added = other.data ? other.at(sequence, row / shape[2] % shape[1], token) : nullptr;
      const int32_t* entries =
          static_cast<const int32_t*>(padding.data) +
          (rank == 1 ? sequence : (rank == 2 ? sequence : sequence * args.queries + token) * keys);
      for (int64_t key = 0; key < keys; ++key) {
        const bool is_real = rank == 1 ? key < *entries : entries[key] > 0;
        sum[row * keys + key] = (is_real ? 0 : filter_) + (added ? read_float(added, other.dtype, key) : 0);
      }
    }
    args.set_mask({DType::kFloat32, shape, sum.data()}, batch, keys);
  }

  int64_t heads_;
  float scale_, filter_;
  bool causal_;
  bool wants_present_[2];
};

}  // namespace

OpDef multi_head_attention_op() {
  return {.domain = kMicrosoft,
          .type = "MultiHeadAttention",
          .inputs = {{"query", kFloats},
                     {"key", kFloats, true},
                     {"value", kFloats, true},
                     {"bias", kFloats, true},
                     {"key_padding_mask", {DType::kInt32}, true},
                     {"attention_bias", kFloats, true},
                     {"past_key", kFloats, true},
                     {"past_value", kFloats, true},
                     unsupported("past_sequence_length"),
                     unsupported("cache_indirection")},
          .outputs = {{"output", kFloats},
                      {"present_key", kFloats, true},
                      {"present_value", kFloats, true},
                      unsupported("qk")},
          .attributes = {{"num_heads", 0, true},
                         {"scale", 0.0f},
                         {"mask_filter_value", -10000.0f},
                         {"unidirectional", 0}},
          .adapter = factory_of<MultiHeadAttention>};
}

}  // namespace catlass
