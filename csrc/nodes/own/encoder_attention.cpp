#include "nodes/own/rotation.h"
#include "ops/token_runs.h"

namespace catlass {
namespace {

enum : size_t { kQkv, kLengths, kFrequencies, kDistanceBias, kPlaces, kPairAxes };

int64_t kv_heads_of(const Node& node) {
  return node.integer(node.integer("kv_heads") == 0 ? "num_heads" : "kv_heads");
}

class EncoderAttention final : public KernelAdapter<AttentionKernel> {
 public:
  EncoderAttention(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        rotation_(node.real("rotary_scale"), /*interleaved=*/false),
        window_(node.integer("window")),
        scale_(node.real("scale")),
        causal_(node.flag("causal")) {
    fixed_.q_heads = node.integer("num_heads");
    fixed_.kv_heads = kv_heads_of(node);
    fixed_.head_size = fixed_.value_size = 1;  // until a run tells them
    if (fixed_.q_heads < 1) fail("attribute num_heads is ", fixed_.q_heads, ", but must be positive");
    fixed_.check_heads();
    if (window_ < 0) fail("attribute window is ", window_, ", but must be positive, or 0 for none");
    const bool asks_int8 = node.choice("compute", std::span(kComputeNames).first(2)) == 1;
    fixed_.may_round = asks_int8 && choice.options.compute != Compute::kFp32 && !node.input(kDistanceBias);
  }

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv);
    AttentionArgs args = fixed_;
    const int64_t heads = args.q_heads + 2 * args.kv_heads;
    if (qkv.shape.rank() != 2 || qkv.shape[1] % heads != 0)
      fail("qkv has shape ", qkv.shape, ", but needs [tokens, ", heads, " * head size]");
    const int64_t size = args.head_size = args.value_size = qkv.shape[1] / heads;
    const int64_t width = args.q_heads * size;
    args.check_heads();
    args.set_scale(scale_);
    const TokenRuns tokens = TokenRuns::ragged(call.input(kLengths), qkv.shape[0]);
    std::vector<int64_t> starts, y_starts;
    for (int64_t index = 0; index < tokens.sequences(); ++index) {
      for (const Range& rows : tokens.of(index)) {
        args.sequences.push_back(sequence_of(rows.size()));
        args.queries = std::max(args.queries, rows.size());
        starts.push_back(rows.begin * qkv.shape[1]);
        y_starts.push_back(rows.begin * width);
      }
    }
    const auto heads_from = [&](int64_t head) {
      return Heads{const_cast<void*>(advance(qkv.data, qkv.dtype, head * size)),
                   qkv.dtype,
                   0,
                   size,
                   qkv.shape[1],
                   starts.data()};
    };
    args.y = {call.output(0, qkv.shape.with(1, width)), qkv.dtype, 0, size, width, y_starts.data()};
    if (args.queries == 0) return;
    args.q = heads_from(0);
    args.k = heads_from(args.q_heads);
    args.v = heads_from(args.q_heads + args.kv_heads);
    const Tensor frequencies = call.input(kFrequencies);
    Places places = Places::of(call.input(kPlaces), call.input(kPairAxes), frequencies, qkv.shape[0]);
    if (frequencies) rotation_.apply_to_encoder(frequencies, std::move(places), args);
    std::vector<float> biases;
    if (const Tensor table = call.input(kDistanceBias)) set_distance_bias(table, biases, args);
    run_and_report(args, call);
  }

  const char* compute() const override { return fixed_.may_round ? "int8_attention" : "fp32"; }

 private:
  Sequence sequence_of(int64_t tokens) const {
    const int64_t reach = window_ > 0 ? std::min(window_, tokens) : tokens;
    Sequence sequence;
    sequence.visible.reserve(tokens);
    for (int64_t token = 0; token < tokens; ++token)
      sequence.visible.push_back(
          Range{token - reach + 1, token + (causal_ ? 1 : reach)}.intersect({0, tokens}));
    return sequence;
  }

  // Lists each head's bias for every distance. A query's mask then starts one place before the last query's.
  static void set_distance_bias(const Tensor& table, std::vector<float>& biases, AttentionArgs& args) {
    if (table.shape.rank() != 2 || table.shape[0] != args.q_heads || table.shape[1] % 2 != 1)
      fail("distance_bias has shape ", table.shape, ", but needs [", args.q_heads, ", an odd number]");
    const int64_t reach = table.shape[1] / 2;
    const int64_t farthest = args.queries - 1;
    for (int64_t head = 0; head < args.q_heads; ++head) {
      const float* middle = static_cast<const float*>(table.data) + head * table.shape[1] + reach;
      for (int64_t distance = -farthest; distance <= farthest; ++distance)
        biases.push_back(middle[std::clamp(distance, -reach, reach)]);
    }
    args.mask = {biases.data() + farthest, DType::kFloat32, 0, 2 * farthest + 1, -1};
  }

  Rotation rotation_;
  int64_t window_;
  float scale_;
  bool causal_;
  AttentionArgs fixed_;  // what the attributes decide
};

std::vector<OutputRule> infer(const Node& node) {
  if (node.input(kQkv).shape.rank() != 2) return {};
  const int64_t q_heads = node.integer("num_heads");
  const int64_t kv_heads = kv_heads_of(node);
  // The adapter names a wrong number of heads.
  if (std::min(q_heads, kv_heads) < 1 || std::max(q_heads, kv_heads) > INT32_MAX)
    return {{DType::kFloat32, {{0, 0}, {}}}};
  const Extent size = Extent{0, 1}.in_runs(node, q_heads + 2 * kv_heads);
  return {{DType::kFloat32, {{0, 0}, Extent::product(q_heads, size.size)}}};
}

}  // namespace

OpDef encoder_attention_op() {
  return {.domain = kDomain,
          .type = "EncoderAttention",
          .inputs = {{"qkv", kFloat32},
                     {"q_lens", {DType::kInt64}},
                     {"frequencies", kFloat32, true},
                     {"distance_bias", kFloat32, true},
                     {"places", {DType::kInt64}, true},
                     {"pair_axes", {DType::kInt64}, true}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"num_heads", 0, true},
                         {"scale", 0.0f},
                         {"kv_heads", 0},
                         {"causal", 0},
                         {"window", 0},
                         {"rotary_scale", 1.0f},
                         {"compute", "fp32"}},
          .adapter = factory_of<EncoderAttention>,
          .infer = infer};
}

}  // namespace catlass
