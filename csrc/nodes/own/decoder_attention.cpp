// A decoder's attention: CachedAttention, PagedAttention, and SharedAttention, which reads either's cache.
#include "nodes/own/chosen_queries.h"
#include "nodes/own/rotation.h"
#include "ops/paged_batch.h"
#include "ops/token_runs.h"

namespace catlass {
namespace {

// Where the three ops have their inputs. An index past a node's last input reads as an absent one.
enum : size_t { kQkv, kKeys, kValues, kPositions = 8, kParents, kAbsent = 13 };
struct Ports {
  bool appends;  // if not, the first input holds only queries, and the caches are no outputs
  size_t mask;
  size_t table;  // q_lens and kv_lens follow it
  size_t frequencies;
  size_t sinks;
  size_t rows = kAbsent;
  size_t ahead = kAbsent;
  size_t places = kAbsent;  // pair_axes follows it
};
constexpr Ports kCached = {.appends = true, .mask = 3, .table = kAbsent, .frequencies = 4, .sinks = 5};
constexpr Ports kPaged = {
    .appends = true, .mask = kAbsent, .table = 3, .frequencies = 6, .sinks = 7, .ahead = 10, .places = 11};
constexpr Ports kShared = {
    .appends = false, .mask = 3, .table = 4, .frequencies = 7, .sinks = kAbsent, .rows = 10, .ahead = 11};

const std::vector<DType> kCacheTypes = {DType::kFloat32, DType::kFloat16, DType::kInt8};

// Numbers the real tokens of one row of the attention mask. The last `queries` slots are the new ones.
Sequence read_sequence(const int64_t* mask, int64_t slots, int64_t queries, int64_t window) {
  const int64_t past = slots - queries;
  Sequence sequence;
  sequence.append_slot = past;
  sequence.first_slot = std::find(mask, mask + slots, 1) - mask;
  // One pass, since every layer reads the mask anew.
  uint64_t ones = 0, bits = 0;
  for (int64_t slot = 0; slot < slots; ++slot) {
    ones += mask[slot];
    bits |= mask[slot];
  }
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

// Views a pool [pages, heads, page, size].
Heads pages_of(const Tensor& pool) {
  return {.data = const_cast<void*>(pool.data),
          .dtype = pool.dtype,
          .head_stride = pool.shape.count(2, 4),
          .token_stride = pool.shape[3],
          .page_tokens = pool.shape[2],
          .page_stride = pool.shape.count(1, 4)};
}

class DecoderAttention final : public KernelAdapter<AttentionKernel> {
 public:
  DecoderAttention(const Node& node, const KernelChoice& choice, const Ports& ports)
      : KernelAdapter(choice),
        ports_(ports),
        rotation_(node),
        q_heads_(node.integer("num_heads")),
        window_(node.integer("window")),
        scale_(node.real("scale")),
        softcap_(node.real("softcap")),
        growth_(node.real("scale_growth")),
        growth_period_(node.integer("growth_period")) {
    const bool asks_int8 = node.choice("compute", std::span(kComputeNames).first(2)) == 1;
    if (asks_int8 && node.input(kKeys).dtype != DType::kInt8)
      fail("compute is int8, which needs an int8 cache, but that is ", node.input(kKeys).dtype);
    rounds_ = asks_int8 && choice.options.compute != Compute::kFp32;
    if (growth_period_ < 1) fail("attribute growth_period is ", growth_period_, ", but must be positive");
    if (window_ < 0) fail("attribute window is ", window_, ", but must be positive, or 0 for none");
    if (node.input(kKeys).dtype != node.input(kValues).dtype)
      fail("past_key is ", node.input(kKeys).dtype, " and past_value ", node.input(kValues).dtype,
           "; they must agree");
    const bool has_mask = bool(node.input(ports.mask));
    for (size_t index = ports.table; index < ports.table + 3; ++index) {
      if (bool(node.input(index)) == has_mask)
        fail("it needs either attention_mask, or block_table with q_lens and kv_lens");
    }
    if (has_mask && (node.input(kPositions) || node.input(kParents)))
      fail("positions and parents go with block_table, but the node has attention_mask");
    if (has_mask && (node.input(ports.rows) || node.input(ports.ahead)))
      fail("rows and ahead go with block_table, but the node has attention_mask");
    if (node.input(ports.ahead) && growth_ != 0) fail("ahead cannot go with scale_growth");
  }

  void run(const Call& call) const override {
    const ChosenQueries::Ports ports = {ports_.table + 1, kPositions, kParents, ports_.rows, ports_.ahead};
    if (!ChosenQueries::are_needed(call, ports)) return attend(call);
    const ChosenQueries chosen(call, ports);
    attend(chosen);
    chosen.finish();
  }

  std::vector<std::span<const std::byte>> own_memory() const override {
    return {memory_of(*this), memory_of(*kernel_)};
  }
  const char* compute() const override { return rounds_ ? "int8_attention" : "fp32"; }

 private:
  void attend(const Call& call) const {
    const Tensor qkv = call.input(kQkv), keys = call.input(kKeys), values = call.input(kValues);
    const Tensor mask = call.input(ports_.mask);
    AttentionArgs args = measure(qkv, keys, values, /*is_paged=*/!mask);
    std::optional<PagedBatch> batch;
    if (mask) {
      read_mask(mask, qkv.shape, keys.shape[2], args);
    } else {
      batch.emplace(call.input(ports_.table), call.input(ports_.table + 1), call.input(ports_.table + 2),
                    qkv.shape[0], keys.shape[0], keys.shape[2]);
      const int64_t* parents = per_token("parents", call.input(kParents), qkv.shape[0]);
      batch->describe(window_, args, parents);
    }
    const Tensor frequencies = call.input(ports_.frequencies);
    const int64_t tokens = qkv.shape[0];
    rotation_.apply(
        frequencies, per_token("positions", call.input(kPositions), tokens), args,
        Places::of(call.input(ports_.places), call.input(ports_.places + 1), frequencies, tokens));
    // This comes after the rotation, which takes a token's position from the last key that it sees.
    if (const int64_t* ahead = per_token("ahead", call.input(ports_.ahead), tokens))
      PagedBatch::look_ahead(ahead, args);
    std::vector<float> sinks;
    args.set_sinks(call.input(ports_.sinks), sinks);

    const int64_t size = args.head_size;
    const auto heads_from = [&](const Tensor& x, int64_t head) {
      return mask ? Heads::token_major(x, size, head * size) : batch->token_major(x, size, head * size);
    };
    const Shape y_shape = qkv.shape.with(-1, q_heads_ * size);
    args.q = heads_from(qkv, 0);
    args.y = heads_from({qkv.dtype, y_shape, call.output(0, y_shape)}, 0);
    args.k = mask ? Heads::head_major(keys) : pages_of(keys);
    args.v = mask ? Heads::head_major(values) : pages_of(values);
    if (ports_.appends && mask) {
      const Shape present = keys.shape.with(2, std::max(keys.shape[2], mask.shape[1]));
      args.append = {.new_k = heads_from(qkv, q_heads_),
                     .new_v = heads_from(qkv, q_heads_ + args.kv_heads),
                     .past_k = args.k,
                     .past_v = args.v,
                     .tokens = args.queries,
                     .past_slots = keys.shape[2],
                     .slots = present[2]};
      args.k = Heads::head_major({keys.dtype, present, call.output(1, present)});
      args.v = Heads::head_major({keys.dtype, present, call.output(2, present)});
    } else if (ports_.appends) {
      args.k.data = updated_pool(call, 1, keys);
      args.v.data = updated_pool(call, 2, values);
      PagedBatch::append(heads_from(qkv, q_heads_), heads_from(qkv, q_heads_ + args.kv_heads), args);
    }
    run_and_report(args, call);
  }

  // Takes the number of KV heads and their size from the cache, and checks qkv against them.
  AttentionArgs measure(const Tensor& qkv, const Tensor& keys, const Tensor& values, bool is_paged) const {
    const char* name = ports_.appends ? "qkv" : "q";
    if (qkv.shape.rank() != (is_paged ? 2 : 3))
      fail(name, " has shape ", qkv.shape, ", but needs [", is_paged ? "" : "batch, ", "tokens, width]");
    if (keys.shape.rank() != 4 || values.shape != keys.shape ||
        (!is_paged && keys.shape[0] != qkv.shape[0])) {
      fail("past_key and past_value have shapes ", keys.shape, " and ", values.shape, ", but both need [",
           is_paged ? "pages, KV heads, page" : concat(qkv.shape[0], ", KV heads, slots"), ", head size]");
    }
    AttentionArgs args;
    args.q_heads = q_heads_;
    args.kv_heads = keys.shape[1];
    args.head_size = args.value_size = head_size_of(keys);
    args.softcap = softcap_;
    args.rounds = rounds_;
    args.growth = growth_;
    args.growth_period = growth_period_;
    args.check_heads();
    args.set_scale(scale_);
    const int64_t heads = ports_.appends ? q_heads_ + 2 * args.kv_heads : q_heads_;
    if (const int64_t width = heads * args.head_size; qkv.shape[-1] != width) {
      fail(name, " has shape ", qkv.shape, ", but ", q_heads_, " query heads and ", args.kv_heads,
           " KV heads of size ", args.head_size, " need a last axis of ", width);
    }
    return args;
  }

  void read_mask(const Tensor& mask, const Shape& qkv, int64_t cache_slots, AttentionArgs& args) const {
    args.queries = qkv[1];
    check_padded_batch(qkv[0], args.queries, mask);
    const int64_t slots = mask.shape[1];
    const int64_t cached = ports_.appends ? slots - args.queries : slots;
    if (cached > cache_slots) {
      fail("attention_mask has shape ", mask.shape, ", which means ", cached,
           " past tokens, but the cache holds only ", cache_slots);
    }
    const int64_t* rows = static_cast<const int64_t*>(mask.data);
    for (int64_t row = 0; row < qkv[0]; ++row)
      args.sequences.push_back(read_sequence(rows + row * slots, slots, args.queries, window_));
  }

  const Ports ports_;
  Rotation rotation_;
  int64_t q_heads_, window_;
  float scale_, softcap_, growth_;
  int64_t growth_period_;
  bool rounds_;
};

template <const Ports& ports>
std::vector<OutputRule> infer(const Node& node) {
  if (!ports.appends) return infer_like<kQkv>(node);
  const bool is_paged = ports.mask == kAbsent;
  const StaticInput& past = node.input(kKeys);
  if (node.input(kQkv).shape.rank() != (is_paged ? 2 : 3) || past.shape.rank() != 4) return {};
  OutputRule y = {DType::kFloat32, *extents_of(node, kQkv)};
  y.extents.back() = Extent::product(node.integer("num_heads"), past.shape[3] < 0 ? -1 : head_size_of(past));
  OutputRule present = {past.dtype, *extents_of(node, kKeys)};
  if (!is_paged) present.extents[2] = {};  // a contiguous cache may grow
  return {y, present, present};
}

template <const Ports& ports>
OpDef decoder_op(const char* type, std::vector<Port> inputs) {
  std::vector<Port> outputs = {{"y", kFloat32}, {"present_key", kCacheTypes}, {"present_value", kCacheTypes}};
  outputs.resize(ports.appends ? 3 : 1);
  return {.domain = kDomain,
          .type = type,
          .inputs = inputs,
          .outputs = outputs,
          .attributes = {{"num_heads", 0, true},
                         {"scale", 0.0f},
                         {"window", 0},
                         {"softcap", 0.0f},
                         {"rotary_interleaved", 0},
                         {"rotary_scale", 1.0f},
                         {"scale_growth", 0.0f},
                         {"growth_period", 1},
                         {"compute", "fp32"}},
          .adapter = factory_of<DecoderAttention, ports>,
          .infer = infer<ports>};
}

}  // namespace

OpDef cached_attention_op() {
  return decoder_op<kCached>("CachedAttention", {{"qkv", kFloat32},
                                                 {"past_key", kCacheTypes},
                                                 {"past_value", kCacheTypes},
                                                 {"attention_mask", {DType::kInt64}},
                                                 {"frequencies", kFloat32, true},
                                                 {"sinks", kFloat32, true}});
}

OpDef paged_attention_op() {
  return decoder_op<kPaged>("PagedAttention", {{"qkv", kFloat32},
                                               {"past_key", kCacheTypes},
                                               {"past_value", kCacheTypes},
                                               {"block_table", {DType::kInt32}},
                                               {"q_lens", {DType::kInt64}},
                                               {"kv_lens", {DType::kInt64}},
                                               {"frequencies", kFloat32, true},
                                               {"sinks", kFloat32, true},
                                               {"positions", {DType::kInt64}, true},
                                               {"parents", {DType::kInt64}, true},
                                               {"ahead", {DType::kInt64}, true},
                                               {"places", {DType::kInt64}, true},
                                               {"pair_axes", {DType::kInt64}, true}});
}

OpDef shared_attention_op() {
  return decoder_op<kShared>("SharedAttention", {{"q", kFloat32},
                                                 {"key", kCacheTypes},
                                                 {"value", kCacheTypes},
                                                 {"attention_mask", {DType::kInt64}, true},
                                                 {"block_table", {DType::kInt32}, true},
                                                 {"q_lens", {DType::kInt64}, true},
                                                 {"kv_lens", {DType::kInt64}, true},
                                                 {"frequencies", kFloat32, true},
                                                 {"positions", {DType::kInt64}, true},
                                                 {"parents", {DType::kInt64}, true},
                                                 {"rows", {DType::kInt64}, true},
                                                 {"ahead", {DType::kInt64}, true}});
}

}  // namespace catlass
