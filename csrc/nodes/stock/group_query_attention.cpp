#include <cstring>

#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kQuery, kKey, kValue, kPastKey, kPastValue, kLengths, kTotal, kCos, kSin, kPositions, kBias };
enum : size_t { kSinks = kBias + 1, kKeyScale, kValueScale, kGains };

// With sliding_window_cache, a cache of `slots` holds only the latest tokens, from its first slot on.
struct Eviction {
  int64_t slots, window;

  // How many, after so many tokens.
  int64_t held(int64_t tokens) const {
    const int64_t step = slots - window + 1;
    return tokens <= slots ? tokens : tokens - step * ceil_div(tokens - slots, step);
  }
};

// Moves `count` slots of one sequence, from slot `first` to the start.
void move_slots(const Heads& from, const Heads& to, int64_t batch, int64_t heads, int64_t first,
                int64_t count) {
  for (int64_t head = 0; head < heads && count > 0 && (first > 0 || from.data != to.data); ++head)
    std::memmove(to.at(batch, head, 0), from.at(batch, head, first),
                 count * from.token_stride * size_of(from.dtype));
}

class GroupQueryAttention final : public StockDecoderAttention {
 public:
  GroupQueryAttention(const Node& node, const KernelChoice& choice)
      : StockDecoderAttention(node, choice, kGains),
        smooths_(node.integer("smooth_softmax") == 1),
        evicts_(node.integer("sliding_window_cache") != 0),
        has_presents_(node.has_output(1) && node.has_output(2)),
        cache_type_(node.input(node.input(kPastKey) ? kPastKey : kQuery).dtype) {
    require_same_type(node, {kQuery, kKey, kValue});
    require_same_type(node, {kPastKey, kPastValue});
    check_quantization(node);
    const bool shares_cache = node.input(kKey).shape.rank() == 3 && node.input(kKey).shape[1] == 0;
    if (shares_cache && evicts_) decline("it reads another node's sliding_window_cache");
    if (node.real("softcap") < 0) decline("its softcap is negative");
    if (evicts_ && (window_ < 0 || !node.input(kPastKey) || node.input(kBias)))
      decline("sliding_window_cache needs a window and a past, and no attention_bias");
    const bool only_attends = shares_cache && !node.has_output(1) && !node.has_output(2);
    if (!has_presents_ && !only_attends) decline("it has no present key or value");
    if (rotates_ && !(node.input(kCos) && node.input(kSin)))
      fail("do_rotary is 1, but cos_cache or sin_cache is missing");
    fixed_.check_heads();
  }

  void run(const Call& call) const override {
    const Tensor query = call.input(kQuery), past_key = call.input(kPastKey),
                 past_value = call.input(kPastValue);
    AttentionArgs args = fixed_;
    const Parts parts = read_new_tokens(call, 3, args);
    const auto heads = [&](const Part& part) {
      return Heads::token_major(part.tensor, args.head_size, part.first);
    };
    Append append = {heads(parts.k), heads(parts.v), {}, {}};
    args.q = heads(parts.q);
    args.queries = append.tokens = query.shape[1];
    const int64_t batch = query.shape[0], total = read_total(call.input(kTotal));
    Shape present = {batch, args.kv_heads, 0,
                     cache_type_ == DType::kUint8 ? ceil_div(args.head_size, 2) : args.head_size};
    if (past_key || past_value) {
      if (past_key.shape.rank() != 4 || past_key.shape.with(2, 0) != present ||
          past_value.shape != past_key.shape) {
        fail("past_key and past_value have shapes ", past_key.shape, " and ", past_value.shape,
             ", but both need [", batch, ", ", args.kv_heads, ", slots, ", present[3], "]");
      }
      append.past_k = Heads::head_major(past_key);
      append.past_v = Heads::head_major(past_value);
      append.past_slots = past_key.shape[2];
    }
    if (evicts_ && append.past_slots < window_)
      fail("the cache has ", append.past_slots, " slots, but sliding_window_cache needs the window's ",
           window_);
    append.slots = evicts_ ? append.past_slots : std::max(append.past_slots, total);
    present = present.with(2, append.slots);
    // A layer that brings no keys reads a cache to which an earlier layer has already added the new ones.
    const bool shares_cache = parts.k.tensor.shape[1] < args.queries;
    if (shares_cache && (evicts_ || append.past_slots < args.queries))
      fail("key is empty, so past_key must hold all tokens, but it has ", append.past_slots, " slots");
    const int64_t earlier_slots = append.past_slots - (shares_cache ? args.queries : 0);
    read_lengths(call.input(kLengths), batch, total, evicts_ ? total : earlier_slots, args);
    if (rotates_) read_rotary(call, total == args.queries, args);
    args.check_heads();
    args.set_scale(scale_);
    if (const Tensor bias = call.input(kBias)) args.set_mask(bias, batch, total);
    std::vector<float> sinks(smooths_ ? args.q_heads : 0);
    args.sinks = smooths_ ? sinks.data() : nullptr;
    args.set_sinks(call.input(kSinks), sinks);

    const Shape y_shape = query.shape.with(2, args.q_heads * args.head_size);
    args.y = Heads::token_major({query.dtype, y_shape, call.output(0, y_shape)}, args.head_size);
    if (shares_cache) return run_on_past(call, present, args);
    args.k = cache({cache_type_, present, call.output(1, present)}, call.input(kKeyScale), args);
    args.v = cache({cache_type_, present, call.output(2, present)}, call.input(kValueScale), args);
    args.append = append;
    if (evicts_ && args.queries > 0) return run_evicting(call, args);
    run_and_report(args, call);
  }

 private:
  void check_quantization(const Node& node) const {
    const bool has_codes = !is_float(cache_type_);
    if (!has_codes && cache_type_ != node.input(kQuery).dtype)
      decline("its cache has another type than its queries");
    for (const auto& [name, scale] : {std::pair{"k_quant_type", kKeyScale}, {"v_quant_type", kValueScale}}) {
      if ((node.text(name) != "NONE") != has_codes || bool(node.input(scale)) != has_codes)
        decline(name, " or a scale does not fit the type of its cache");
    }
    if (has_codes && node.integer("kv_cache_bit_width") != (cache_type_ == DType::kInt8 ? 8 : 4))
      decline("kv_cache_bit_width does not fit the type of its cache");
  }

  static Heads cache(const Tensor& tensor, const Tensor& scales, const AttentionArgs& args) {
    Heads heads = Heads::head_major(tensor);
    heads.scales = floats_of(scales);
    heads.scales_by_channel = scales && scales.shape.count() != 1;
    if (heads.scales_by_channel && scales.shape.count() != args.kv_heads * args.head_size)
      fail("a cache's scales have shape ", scales.shape, ", but need one element, or ", args.kv_heads, " x ",
           args.head_size);
    return heads;
  }

  void run_on_past(const Call& call, const Shape& present, AttentionArgs& args) const {
    args.k = cache(call.input(kPastKey), call.input(kKeyScale), args);
    args.v = cache(call.input(kPastValue), call.input(kValueScale), args);
    for (int i = 0; i < 2 && has_presents_; ++i) {
      const Tensor past = call.input(kPastKey + i);
      const Tensor copy = {cache_type_, present, call.output(1 + i, present)};
      if (copy.data == past.data) continue;
      std::memset(const_cast<void*>(copy.data), 0, present.count() * size_of(cache_type_));
      for (int64_t row = 0; row < present[0]; ++row)
        move_slots(Heads::head_major(past), Heads::head_major(copy), row, args.kv_heads, 0, past.shape[2]);
    }
    run_and_report(args, call);
  }

  // The sequences come with their keys numbered from the start of the text.
  void run_evicting(const Call& call, AttentionArgs& args) const {
    Append& append = *args.append;
    const Eviction eviction = {append.slots, window_};
    const Heads past[] = {append.past_k, append.past_v}, present[] = {args.k, args.v};
    const int64_t batch = std::ssize(args.sequences);
    // Old slots can go first, unless a new token still reads them. Then the run needs a longer cache.
    bool fits = true;
    for (const Sequence& sequence : args.sequences) {
      const int64_t end = sequence.visible.back().end, kept_from = end - eviction.held(end);
      fits &= kept_from <= sequence.visible[0].begin &&
              sequence.append_slot + args.queries - kept_from <= eviction.slots;
    }
    Buffer<char> longer[2];
    for (int i = 0; i < 2 && !fits; ++i) {
      Heads& heads = i ? args.v : args.k;
      const Shape shape = {batch, args.kv_heads, eviction.slots + args.queries, heads.token_stride};
      longer[i] = Buffer<char>(checked_product(shape.count(), size_of(heads.dtype)));
      heads.data = longer[i].data();
      heads.batch_stride = shape.count(1, 4);
      heads.head_stride = shape.count(2, 4);
    }
    std::vector<Range> kept;
    for (int64_t row = 0; Sequence& sequence : args.sequences) {
      const int64_t before = sequence.append_slot, end = sequence.visible.back().end;
      const int64_t past_from = before - eviction.held(before), kept_from = end - eviction.held(end);
      const int64_t first = fits ? kept_from : std::min(kept_from, sequence.visible[0].begin);
      for (int i = 0; i < 2; ++i) {
        // Unused slots keep what they held.
        move_slots(past[i], present[i], row, args.kv_heads, 0, eviction.slots);
        move_slots(present[i], i ? args.v : args.k, row, args.kv_heads, first - past_from, before - first);
      }
      for (Range& keys : sequence.visible) keys = {keys.begin - first, keys.end - first};
      sequence.append_slot -= first;
      kept.push_back({kept_from - first, end - first});
      ++row;
    }
    append.past_k = args.k;
    append.past_v = args.v;
    run_and_report(args, call);
    for (int64_t row = 0; row < batch && !fits; ++row) {
      for (int i = 0; i < 2; ++i)
        move_slots(i ? args.v : args.k, present[i], row, args.kv_heads, kept[row].begin, kept[row].size());
    }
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

  // For a first prompt, the op takes only the first of the given positions, and counts on from there.
  static void read_rotary(const Call& call, bool first_prompt, AttentionArgs& args) {
    const Tensor cos = call.input(kCos), sin = call.input(kSin), given = call.input(kPositions);
    const int64_t batch = std::ssize(args.sequences);
    if (given && given.shape.count() < (first_prompt ? 1 : batch * args.queries))
      fail("position_ids has shape ", given.shape, ", but needs [", batch, ", ", args.queries, "]");
    for (int64_t i = 0; i < batch * args.queries; ++i) {
      const int64_t token = i % args.queries;
      const int64_t position = given ? read_index(given.data, given.dtype, first_prompt ? 0 : i)
                                     : args.sequences[i / args.queries].append_slot;
      add_rotation(cos, sin,
                   given && !first_prompt ? position : std::min(position, INT64_MAX - token) + token,
                   args.rotary);
    }
  }

  bool smooths_, evicts_, has_presents_;
  DType cache_type_;
};

}  // namespace

OpDef group_query_attention_op() {
  const std::vector<DType> cache = {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kInt8,
                                    DType::kUint8};
  return {.domain = kMicrosoft,
          .type = "GroupQueryAttention",
          .inputs = {{"query", kFloats},
                     {"key", kFloats, true},
                     {"value", kFloats, true},
                     {"past_key", cache, true},
                     {"past_value", cache, true},
                     {"seqlens_k", {DType::kInt32}},
                     {"total_sequence_length", {DType::kInt32}},
                     {"cos_cache", kFloats, true},
                     {"sin_cache", kFloats, true},
                     {"position_ids", {DType::kInt64}, true},
                     {"attention_bias", kFloats, true},
                     {"head_sink", kFloats, true},
                     {"k_scale", kFloat32, true},
                     {"v_scale", kFloat32, true},
                     {"q_norm_weight", kFloats, true},
                     {"k_norm_weight", kFloats, true}},
          .outputs = {{"output", kFloats},
                      {"present_key", cache},
                      {"present_value", cache},
                      unsupported("output_qk")},
          .attributes = {{"num_heads", 0, true},
                         {"kv_num_heads", 0, true},
                         {"scale", 0.0f},
                         {"softcap", 0.0f},
                         {"local_window_size", -1},
                         {"do_rotary", 0},
                         {"rotary_interleaved", 0},
                         {"smooth_softmax", -1},
                         fixed("causal", 1),
                         fixed("qk_output", 0),
                         {"sliding_window_cache", 0},
                         {"k_quant_type", "NONE"},
                         {"v_quant_type", "NONE"},
                         {"kv_cache_bit_width", 8},
                         {"qk_norm_epsilon", 1e-6f},
                         nonzero("q_norm_epsilon", 0.0f),
                         nonzero("k_norm_epsilon", 0.0f)},
          .adapter = factory_of<GroupQueryAttention>};
}

}  // namespace catlass
