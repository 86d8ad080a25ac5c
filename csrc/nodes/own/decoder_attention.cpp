#include "nodes/own/decoder_attention.h"

#include <cmath>

namespace catlass {

void Rotation::apply(const Tensor& frequencies, const Memory& memory, AttentionArgs& args) const {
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
  if (!memory.is_host()) {
    rotary.frequencies = static_cast<const float*>(frequencies.data);
    rotary.frequency_stride = shape.rank() == 2 ? rotary.pairs : 0;
    rotary.scale = scale_;
    return;
  }
  int64_t tokens = 0;
  for (const Sequence& sequence : args.sequences) {
    rotary.starts.push_back(tokens);
    tokens += std::ssize(sequence.visible);
  }
  rotary.cos.resize(tokens * rotary.pairs);
  rotary.sin.resize(rotary.cos.size());
  const float* own = static_cast<const float*>(frequencies.data);
  size_t index = 0;
  for (const Sequence& sequence : args.sequences) {
    for (const Range& keys : sequence.visible) {
      const float position = static_cast<float>(std::max<int64_t>(keys.end - 1, 0));
      for (int64_t pair = 0; pair < rotary.pairs; ++pair, ++index) {
        const float angle = position * own[pair];
        rotary.cos[index] = std::cos(angle) * scale_;
        rotary.sin[index] = std::sin(angle) * scale_;
      }
    }
    if (shape.rank() == 2) own += rotary.pairs;
  }
}

DecoderAttention::DecoderAttention(const Node& node, const KernelChoice& choice)
    : kernel_(choice.create<AttentionKernel>()),
      rotation_(node),
      q_heads_(node.integer("num_heads")),
      window_(node.integer("window")),
      scale_(node.real("scale")),
      softcap_(node.real("softcap")) {
  if (window_ < 0) fail("attribute window is ", window_, ", but must be positive, or 0 for none");
  if (node.input(1).dtype != node.input(2).dtype)
    fail("past_key is ", node.input(1).dtype, " and past_value ", node.input(2).dtype, "; they must agree");
}

std::vector<AttributeDef> DecoderAttention::attributes() {
  return {
      {"num_heads", int64_t{0}, true},    {"scale", 0.0f},       {"window", int64_t{0}}, {"softcap", 0.0f},
      {"rotary_interleaved", int64_t{0}}, {"rotary_scale", 1.0f}};
}

Extent DecoderAttention::output_width(const Node& node) {
  const StaticInput& cache = node.input(1);
  return Extent::product(node.integer("num_heads"), cache.shape[3] < 0 ? -1 : head_size_of(cache));
}

AttentionArgs DecoderAttention::measure(const Tensor& qkv, const Tensor& cache) const {
  AttentionArgs args;
  args.q_heads = q_heads_;
  args.kv_heads = cache.shape[1];
  args.head_size = args.value_size = head_size_of(cache);
  args.softcap = softcap_;
  args.check_heads();
  args.set_scale(scale_);
  if (const int64_t width = (q_heads_ + 2 * args.kv_heads) * args.head_size; qkv.shape[-1] != width) {
    fail("qkv has shape ", qkv.shape, ", but ", q_heads_, " query heads and ", args.kv_heads,
         " KV heads of size ", args.head_size, " need a last axis of ", width);
  }
  return args;
}

}  // namespace catlass
