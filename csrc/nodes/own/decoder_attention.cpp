#include "nodes/own/decoder_attention.h"

#include <cmath>

namespace catlass {
namespace {

// Each sequence takes memory, even where the tensors are empty.
constexpr int64_t kMaxSequences = 1 << 22;
constexpr int64_t kMostKeptAngles = 1 << 18;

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

// All that decides the cosines and sines of a run.
struct Angles {
  std::vector<float> frequencies;
  // For each token, where its frequencies start, and its position.
  std::vector<std::pair<int64_t, int64_t>> tokens;
  int64_t pairs;
  float scale;

  bool operator==(const Angles&) const = default;

  void compute(Rotary& rotary) const {
    for (const auto& [first, position] : tokens) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const float angle = static_cast<float>(position) * frequencies[first + pair];
        rotary.cos.push_back(std::cos(angle) * scale);
        rotary.sin.push_back(std::sin(angle) * scale);
      }
    }
  }
};

}  // namespace

void Rotation::apply(const Tensor& frequencies, const Memory& memory, AttentionArgs& args,
                     const int64_t* positions) const {
  if (!frequencies) return;
  const Shape& shape = frequencies.shape;
  const int64_t batch = std::ssize(args.sequences);
  if (shape.rank() != 1 && (shape.rank() != 2 || shape[0] != batch))
    fail("frequencies has shape ", shape, ", but needs one axis, or a row for each of the ", batch,
         " sequences");
  Rotary& rotary = args.rotary;
  rotary.pairs = shape[-1];
  rotary.interleaved = interleaved_;
  args.check_heads();
  const float* given = static_cast<const float*>(frequencies.data);
  const int64_t stride = shape.rank() == 2 ? rotary.pairs : 0;
  if (!memory.is_host()) {
    if (positions) fail("positions is not supported on the GPU, so it must be empty");
    rotary.frequencies = given;
    rotary.frequency_stride = stride;
    rotary.scale = scale_;
    return;
  }
  Angles angles = {{given, given + shape.count()}, {}, rotary.pairs, scale_};
  for (int64_t index = 0; index < batch; ++index) {
    rotary.starts.push_back(std::ssize(angles.tokens));
    for (const Range& keys : args.sequences[index].visible) {
      const int64_t position = positions ? *positions++ : std::max<int64_t>(keys.end - 1, 0);
      if (position < 0)
        fail("positions[", angles.tokens.size(), "] is ", position, ", but must not be negative");
      angles.tokens.emplace_back(index * stride, position);
    }
  }
  // Every layer asks for the same angles while the other threads wait, so the last result is kept.
  thread_local Angles last_angles = {};
  thread_local Rotary last;
  if (angles == last_angles) {
    rotary.cos = last.cos;
    rotary.sin = last.sin;
    return;
  }
  angles.compute(rotary);
  if (std::ssize(rotary.cos) > kMostKeptAngles) return;
  last = Rotary(rotary);  // A copy that runs out of memory must leave `last` whole.
  last_angles = std::move(angles);
}

DecoderAttention::DecoderAttention(const Node& node, const KernelChoice& choice)
    : kernel_(choice.create<AttentionKernel>()),
      rotation_(node),
      q_heads_(node.integer("num_heads")),
      window_(node.integer("window")),
      scale_(node.real("scale")),
      softcap_(node.real("softcap")),
      growth_(node.real("scale_growth")),
      growth_period_(node.integer("growth_period")) {
  const bool asks_int8 = node.choice("compute", std::span(kComputeNames).first(2)) == 1;
  if (asks_int8 && node.input(1).dtype != DType::kInt8)
    fail("compute is int8, which needs an int8 cache, but that is ", node.input(1).dtype);
  rounds_ = asks_int8 && choice.options.compute != Compute::kFp32 && !choice.device;
  if (growth_period_ < 1) fail("attribute growth_period is ", growth_period_, ", but must be positive");
  if (window_ < 0) fail("attribute window is ", window_, ", but must be positive, or 0 for none");
  if (node.input(1).dtype != node.input(2).dtype)
    fail("past_key is ", node.input(1).dtype, " and past_value ", node.input(2).dtype, "; they must agree");
}

std::vector<AttributeDef> DecoderAttention::attributes() {
  return {{"num_heads", int64_t{0}, true},
          {"scale", 0.0f},
          {"window", int64_t{0}},
          {"softcap", 0.0f},
          {"rotary_interleaved", int64_t{0}},
          {"rotary_scale", 1.0f},
          {"scale_growth", 0.0f},
          {"growth_period", int64_t{1}},
          {"compute", "fp32"}};
}

Extent DecoderAttention::output_width(const Node& node) {
  const StaticInput& cache = node.input(1);
  return Extent::product(node.integer("num_heads"), cache.shape[3] < 0 ? -1 : head_size_of(cache));
}

AttentionArgs DecoderAttention::measure(const Tensor& qkv, const Tensor& cache, bool appends) const {
  AttentionArgs args;
  args.q_heads = q_heads_;
  args.kv_heads = cache.shape[1];
  args.head_size = args.value_size = head_size_of(cache);
  args.softcap = softcap_;
  args.rounds = rounds_;
  args.growth = growth_;
  args.growth_period = growth_period_;
  args.check_heads();
  args.set_scale(scale_);
  const int64_t heads = appends ? q_heads_ + 2 * args.kv_heads : q_heads_;
  if (const int64_t width = heads * args.head_size; qkv.shape[-1] != width) {
    fail(appends ? "qkv" : "q", " has shape ", qkv.shape, ", but ", q_heads_, " query heads and ",
         args.kv_heads, " KV heads of size ", args.head_size, " need a last axis of ", width);
  }
  return args;
}

AttentionArgs DecoderAttention::read_padded(const Tensor& qkv, const Tensor& keys, const Tensor& values,
                                            const Tensor& mask, bool appends) const {
  const Shape& past = keys.shape;
  if (qkv.shape.rank() != 3)
    fail(appends ? "qkv" : "q", " has shape ", qkv.shape, ", but needs [batch, tokens, width]");
  const int64_t batch = qkv.shape[0];
  const int64_t queries = qkv.shape[1];
  if (batch > kMaxSequences) fail("qkv has ", batch, " sequences, and the limit is ", kMaxSequences);
  if (past.rank() != 4 || past[0] != batch || values.shape != past) {
    fail("past_key and past_value have shapes ", past, " and ", values.shape, ", but both need [", batch,
         ", KV heads, slots, head size]");
  }
  if (mask.shape.rank() != 2 || mask.shape[0] != batch || mask.shape[1] < queries)
    fail("attention_mask has shape ", mask.shape, ", but needs [", batch, ", past tokens + ", queries, "]");
  const int64_t slots = mask.shape[1];
  const int64_t cached = appends ? slots - queries : slots;
  if (cached > past[2]) {
    fail("attention_mask has shape ", mask.shape, ", which means ", cached,
         " past tokens, but the cache holds only ", past[2]);
  }
  AttentionArgs args = measure(qkv, keys, appends);
  args.queries = queries;
  for (int64_t row = 0; row < batch; ++row)
    args.sequences.push_back(
        read_sequence(static_cast<const int64_t*>(mask.data) + row * slots, slots, queries, window_));
  return args;
}

AttentionArgs DecoderAttention::measure_paged(const Tensor& qkv, const Tensor& keys, const Tensor& values,
                                              bool appends) const {
  if (qkv.shape.rank() != 2)
    fail(appends ? "qkv" : "q", " has shape ", qkv.shape, ", but needs [tokens, width]");
  if (keys.shape.rank() != 4 || values.shape != keys.shape) {
    fail("past_key and past_value have shapes ", keys.shape, " and ", values.shape,
         ", but both need [pages, KV heads, page, head size]");
  }
  return measure(qkv, keys, appends);
}

void DecoderAttention::place_tokens(const Call& call, const PagedBatch& batch, const Tensor& frequencies,
                                    AttentionArgs& args) const {
  const int64_t tokens = call.input(0).shape[0];
  const int64_t* parents = per_token("parents", call.input(kParents), tokens);
  if (parents && !call.memory().is_host()) fail("parents is not supported on the GPU, so it must be empty");
  batch.describe(window_, args, parents);
  rotation_.apply(frequencies, call.memory(), args, per_token("positions", call.input(kPositions), tokens));
}

Heads DecoderAttention::pages_of(const Tensor& pool) {
  return {.data = const_cast<void*>(pool.data),
          .dtype = pool.dtype,
          .head_stride = pool.shape.count(2, 4),
          .token_stride = pool.shape[3],
          .page_tokens = pool.shape[2],
          .page_stride = pool.shape.count(1, 4)};
}

}  // namespace catlass
