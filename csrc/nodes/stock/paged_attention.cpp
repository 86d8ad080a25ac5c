// onnxruntime's PagedAttention, whose pools are [pages, page, heads, size].
#include <cstring>

#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"
#include "ops/paged_batch.h"

namespace catlass {
namespace {

enum : size_t {
  kQuery,
  kKey,
  kValue,
  kKeyPool,
  kValuePool,
  kEnds,
  kPastLengths,
  kTable,
  kCos,
  kSin,
  kSlots,
  kSinks,
  kGains
};

class PagedAttention final : public StockDecoderAttention {
 public:
  PagedAttention(const Node& node, const KernelChoice& choice)
      : StockDecoderAttention(node, choice, kGains), wants_pools_{node.has_output(1), node.has_output(2)} {
    require_same_type(node, {kQuery, kKey, kValue, kKeyPool, kValuePool});
    if (node.input(kKeyPool).constant || node.input(kValuePool).constant) decline("its cache is a constant");
    fixed_.check_heads();
  }

  void run(const Call& call) const override {
    AttentionArgs args = fixed_;
    const Parts parts = read_new_tokens(call, 2, args);
    const Tensor pools[] = {call.input(kKeyPool), call.input(kValuePool)}, past = call.input(kPastLengths);
    const Shape& pool = pools[0].shape;
    if (pool.rank() != 4 || pool[2] != args.kv_heads || pool[3] != args.head_size || pools[1].shape != pool) {
      fail("key_cache and value_cache have shapes ", pool, " and ", pools[1].shape,
           ", but both need [pages, page, ", args.kv_heads, ", ", args.head_size, "]");
    }
    const std::vector<int64_t> q_lens = lengths_between(call.input(kEnds));
    const Shape sequences = {std::ssize(q_lens)};
    require_shape("past_seqlens", past, sequences);
    std::vector<int64_t> kv_lens = q_lens;
    for (size_t i = 0; i < kv_lens.size(); ++i) kv_lens[i] += read_index(past.data, past.dtype, i);
    const int64_t tokens = parts.q.tensor.shape[0];
    PagedBatch batch(call.input(kTable), {DType::kInt64, sequences, q_lens.data()},
                     {DType::kInt64, sequences, kv_lens.data()}, tokens, pool[0], pool[1]);
    batch.describe(window_, args);
    if (rotates_) rotate(call, args);
    args.check_heads();
    args.set_scale(scale_);
    std::vector<float> sinks;
    args.set_sinks(call.input(kSinks), sinks);

    const auto heads = [&](const Part& part) {
      return batch.token_major(part.tensor, args.head_size, part.first);
    };
    const Shape y = {tokens, args.q_heads * args.head_size};
    args.q = heads(parts.q);
    args.y = heads({{pools[0].dtype, y, call.output(0, y)}});
    // The op is defined to write to its inputs.
    args.k = {const_cast<void*>(pools[0].data), pools[0].dtype, 0, pool[3], pool.count(2, 4)};
    args.v = {const_cast<void*>(pools[1].data), pools[1].dtype, 0, pool[3], pool.count(2, 4)};
    PagedBatch::append(heads(parts.k), heads(parts.v), args);
    run_and_report(args, call);
    for (size_t index = 0; index < 2; ++index) {
      void* alias = wants_pools_[index] ? call.output(index + 1, pool) : nullptr;
      if (alias && alias != pools[index].data)
        std::memcpy(alias, pools[index].data, pool.count() * size_of(pools[index].dtype));
    }
  }

 private:
  static void rotate(const Call& call, AttentionArgs& args) {
    const Tensor cos = call.input(kCos), sin = call.input(kSin);
    for (int64_t row = 0; const Sequence& sequence : args.sequences) {
      args.rotary.starts.push_back(row);
      row += std::ssize(sequence.visible);
      for (const Range& keys : sequence.visible) add_rotation(cos, sin, keys.end - 1, args.rotary);
    }
  }

  bool wants_pools_[2];
};

}  // namespace

OpDef stock_paged_attention_op() {
  const std::vector<DType> indices = {DType::kInt32};
  return {
      .domain = kMicrosoft,
      .type = "PagedAttention",
      .inputs = {{"query", kFloats},
                 {"key", kFloats, true},
                 {"value", kFloats, true},
                 {"key_cache", kFloats},
                 {"value_cache", kFloats},
                 {"cumulative_sequence_length", indices},
                 {"past_seqlens", indices},
                 {"block_table", indices},
                 {"cos_cache", kFloats, true},
                 {"sin_cache", kFloats, true},
                 unsupported("slot_mapping"),
                 {"head_sink", kFloats, true},
                 {"q_norm_weight", kFloats, true},
                 {"k_norm_weight", kFloats, true},
                 unsupported("k_scale"),
                 unsupported("v_scale"),
                 {"attention_metadata", indices, true}},
      .outputs = {{"output", kFloats}, {"key_cache_out", kFloats, true}, {"value_cache_out", kFloats, true}},
      .attributes = {{"num_heads", 0, true},
                     {"kv_num_heads", 0, true},
                     {"scale", 0.0f},
                     {"softcap", 0.0f},
                     {"local_window_size", -1},
                     {"do_rotary", 0},
                     {"rotary_interleaved", 0},
                     {"qk_norm_epsilon", 1e-6f},
                     fixed("is_causal", 1),
                     fixed("k_quant_type", "NONE"),
                     fixed("v_quant_type", "NONE"),
                     fixed("k_cache_dtype", ""),
                     fixed("v_cache_dtype", ""),
                     fixed("kv_cache_layout", "SEPARATE")},
      .adapter = factory_of<PagedAttention>};
}

}  // namespace catlass
