// The ops of a layer that carries a state of fixed size.
#include "core/floats.h"
#include "nodes/own/shared.h"
#include "ops/guessed_rows.h"

namespace catlass {
namespace {

// The last inputs of an op with a state. One of the first two tells where the sequences lie.
enum : size_t { kAttentionMask, kLengths, kParents, kGuessCounts, kAccepted, kPastGuesses };
constexpr size_t kPresentGuesses = 2;

std::vector<Port> with_placement(const std::vector<Port>& ports) {
  const std::vector<DType> integers = {DType::kInt64};
  return ports + std::vector<Port>{{"attention_mask", integers, true}, {"q_lens", integers, true},
                                   {"parents", integers, true},        {"guess_counts", integers, true},
                                   {"accepted", integers, true},       {"past_guesses", kFloat32, true}};
}

std::vector<Port> recurrent_outputs() {
  return {{"y", kFloat32}, {"present", kFloat32}, {"present_guesses", kFloat32, true}};
}

void check_guess_ports(const Node& node, size_t mask_index) {
  const auto has = [&](size_t port) { return static_cast<bool>(node.input(mask_index + port)); };
  const bool present[] = {has(kParents), has(kGuessCounts), has(kAccepted), has(kPastGuesses),
                          node.has_output(kPresentGuesses)};
  const auto count = std::ranges::count(present, true);
  if (count > 0 && (count < std::ssize(present) || !has(kLengths)))
    fail(
        "parents, guess_counts, accepted, past_guesses and the output present_guesses go together, and need ",
        "q_lens, but the node has only some of them");
}

// Nothing if the node takes no guesses, or this run neither has nor accepts any.
std::optional<GuessedRows> read_guesses(const Call& call, size_t mask_index, const TokenRuns& tokens,
                                        std::initializer_list<GuessedRows::Source> sources) {
  const Tensor past = call.input(mask_index + kPastGuesses);
  if (!past) return {};
  const GuessedRows::Inputs inputs = {call.input(mask_index + kParents),
                                      call.input(mask_index + kGuessCounts),
                                      call.input(mask_index + kAccepted), past};
  GuessedRows guesses(tokens, inputs, sources, static_cast<float*>(call.output(kPresentGuesses, past.shape)));
  if (guesses.empty()) return {};
  return guesses;
}

std::vector<OutputRule> with_guess_rule(std::vector<OutputRule> rules, const Node& node, int mask_index) {
  if (const auto saved = extents_of(node, mask_index + static_cast<int>(kPastGuesses)))
    rules.push_back({DType::kFloat32, *saved});
  return rules;
}

TokenRuns read_tokens(const Call& call, size_t mask_index) {
  const Shape x = call.input(0).shape;
  const Tensor mask = call.input(mask_index), lengths = call.input(mask_index + kLengths);
  if (mask && lengths) fail("it has both attention_mask and q_lens, but takes at most one");
  if (x.rank() != (lengths ? 2 : 3))
    fail("the input has shape ", x, ", but needs ",
         lengths ? "[tokens, width] with q_lens" : "[batch, tokens, width]");
  return lengths ? TokenRuns::ragged(lengths, x[0]) : TokenRuns::padded(x[0], x[1], mask);
}

class CausalConv final : public KernelAdapter<CausalConvKernel> {
 public:
  enum : size_t { kX, kWeight, kPast, kBias, kMask };

  CausalConv(const Node& node, const KernelChoice& choice) : KernelAdapter(choice) {
    fixed_.activation =
        node.choice("activation", std::array{"none", "silu"}) ? Activation::kSilu : Activation::kNone;
    fixed_.gated = node.flag("gated");
    check_guess_ports(node, kMask);
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX), weight = call.input(kWeight), past = call.input(kPast),
                 bias = call.input(kBias);
    CausalConvArgs args = fixed_;
    args.tokens = read_tokens(call, kMask);
    const int64_t parts = args.gated ? 3 : 1;
    if (weight.shape.rank() != 2 || weight.shape[0] < 1 || weight.shape[0] > kMaxTaps ||
        weight.shape[1] > x.shape[-1] / parts) {
      fail("the weight has shape ", weight.shape, ", but needs [taps, channels], with 1 to ", kMaxTaps,
           " taps and at most ", x.shape[-1] / parts, " channels for an input of shape ", x.shape);
    }
    args.taps = weight.shape[0];
    args.channels = weight.shape[1];
    require_shape("past", past, {args.tokens.sequences(), args.taps - 1, args.channels});
    require_shape("bias", bias, {args.channels});
    args.x = floats_of(x);
    args.x_stride = x.shape[-1];
    args.weight = floats_of(weight);
    args.bias = floats_of(bias);
    args.past = floats_of(past);
    args.y = static_cast<float*>(call.output(0, x.shape.with(-1, args.channels)));
    args.present = static_cast<float*>(call.output(1, past.shape));
    const auto guesses =
        read_guesses(call, kMask, args.tokens, {{args.x, args.x_stride, parts * args.channels}});
    args.guesses = guesses ? &*guesses : nullptr;
    if (args.channels > 0) kernel_->run(args, call);
  }

  static std::vector<OutputRule> infer(const Node& node) {
    auto y = extents_of(node, kX), present = extents_of(node, kPast);
    if (!y || y->empty() || !present || node.input(kWeight).shape.rank() != 2) return {};
    y->back() = {kWeight, 1};
    return with_guess_rule({{DType::kFloat32, *y}, {DType::kFloat32, *present}}, node, kMask);
  }

 private:
  CausalConvArgs fixed_;
};

class LinearAttention final : public KernelAdapter<LinearAttentionKernel> {
 public:
  enum : size_t { kQkv, kGates, kPast, kDecayFactors, kStepBias, kSkip, kMask };

  LinearAttention(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        key_heads_(node.integer("key_heads")),
        is_delta_(node.choice("rule", std::array{"gated_delta", "mamba2"}) == 0) {
    check_guess_ports(node, kMask);
  }

  void run(const Call& call) const override {
    const Tensor qkv = call.input(kQkv), gates = call.input(kGates), past = call.input(kPast);
    LinearAttentionArgs args;
    args.tokens = read_tokens(call, kMask);
    if (past.shape.rank() != 4 || past.shape[0] != args.tokens.sequences())
      fail("past has shape ", past.shape, ", but needs [", args.tokens.sequences(),
           ", heads, key size, value size]");
    args.heads = past.shape[1];
    args.q_heads = args.k_heads = key_heads_;
    args.key_size = past.shape[2];
    args.value_size = past.shape[3];
    args.check_heads();
    const int64_t keys = key_heads_ * args.key_size, values = args.heads * args.value_size;
    require_shape("qkv", qkv, qkv.shape.with(-1, 2 * keys + values));
    require_shape("gates", gates, qkv.shape.with(-1, args.heads << is_delta_));
    args.decay_factors = by_head("decay_factors", call.input(kDecayFactors), args.heads);
    args.decay_bias = by_head("step_bias", call.input(kStepBias), args.heads);
    args.skip = by_head("skip", call.input(kSkip), args.heads);
    args.y = static_cast<float*>(call.output(0, qkv.shape.with(-1, values)));
    args.present = static_cast<float*>(call.output(1, past.shape));
    args.past = floats_of(past);
    const ByToken qkv_rows = {floats_of(qkv), qkv.shape[-1]};
    const ByToken gate_rows = {floats_of(gates), gates.shape[-1]};
    if (args.tokens.rows > 0) point_at(args, qkv_rows, gate_rows);
    args.corrects = args.normalizes = args.squashes_rates = is_delta_;
    args.rate_is_step = !is_delta_;
    args.scale = is_delta_ ? 1 / std::sqrt(static_cast<float>(args.key_size)) : 1;
    const auto guesses = read_guesses(call, kMask, args.tokens,
                                      {{qkv_rows.data, qkv_rows.stride, qkv_rows.stride},
                                       {gate_rows.data, gate_rows.stride, gate_rows.stride}});
    LinearAttentionArgs saved;
    if (guesses) {
      saved = args;
      saved.y = nullptr;
      point_at(saved, {guesses->past(), guesses->width()},
               {guesses->past() + qkv_rows.stride, guesses->width()});
      args.guesses = &*guesses;
      args.saved = &saved;
    }
    run_and_report(args, call);
  }

  static std::vector<OutputRule> infer(const Node& node) {
    auto y = extents_of(node, kQkv);
    const Shape& past = node.input(kPast).shape;
    if (!y || y->empty() || past.rank() != 4) return {};
    y->back() = Extent::product(past[1], past[3]);
    return with_guess_rule({{DType::kFloat32, *y}, {DType::kFloat32, *extents_of(node, kPast)}}, node, kMask);
  }

 private:
  void point_at(LinearAttentionArgs& args, ByToken qkv, ByToken gates) const {
    const int64_t keys = key_heads_ * args.key_size;
    args.q = qkv;
    args.k = {qkv.data + keys, qkv.stride};
    args.v = {qkv.data + 2 * keys, qkv.stride};
    args.decays = gates;
    if (is_delta_) args.rates = {gates.data + args.heads, gates.stride};
  }

  static const float* by_head(const char* name, const Tensor& tensor, int64_t heads) {
    require_shape(name, tensor, {heads});
    return floats_of(tensor);
  }

  int64_t key_heads_;
  bool is_delta_;
};

class GatedNorm final : public KernelAdapter<GatedNormKernel> {
 public:
  GatedNorm(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), epsilon_(node.real("epsilon")), gates_first_(node.flag("gate_first")) {
    if (!(epsilon_ >= 0)) fail("epsilon is ", epsilon_, ", but must not be negative");
  }

  void run(const Call& call) const override {
    const Tensor x = call.input(0), gate = call.input(1), weight = call.input(2);
    if (x.shape.rank() == 0 || weight.shape.rank() != 2 || weight.shape.count() != x.shape[-1])
      fail("the weight has shape ", weight.shape,
           ", but needs [groups, size] that fill the rows of an input of shape ", x.shape);
    const int64_t width = x.shape[-1];
    if (gate.shape.rank() == 0 || gate.shape.with(-1, width) != x.shape || gate.shape[-1] < width)
      fail("gate has shape ", gate.shape, ", but needs the input's, ", x.shape, ", or longer rows");
    float* y = static_cast<float*>(call.output(0, x.shape));
    if (x.shape.count() == 0) return;
    kernel_->run({x.shape.rows(), weight.shape[0], weight.shape[1], floats_of(x),
                  floats_of(gate) + gate.shape[-1] - width, gate.shape[-1], floats_of(weight),
                  weight.shape[1], epsilon_, Activation::kSilu, gates_first_, y},
                 call);
  }

 private:
  float epsilon_;
  bool gates_first_;
};

}  // namespace

OpDef causal_conv_op() {
  return {.domain = kDomain,
          .type = "CausalConv",
          .inputs = with_placement(
              {{"x", kFloat32}, {"weight", kFloat32}, {"past", kFloat32}, {"bias", kFloat32, true}}),
          .outputs = recurrent_outputs(),
          .attributes = {{"activation", "none"}, {"gated", 0}},
          .adapter = factory_of<CausalConv>,
          .infer = CausalConv::infer};
}

OpDef linear_attention_op() {
  return {.domain = kDomain,
          .type = "LinearAttention",
          .inputs = with_placement({{"qkv", kFloat32},
                                    {"gates", kFloat32},
                                    {"past", kFloat32},
                                    {"decay_factors", kFloat32},
                                    {"step_bias", kFloat32},
                                    {"skip", kFloat32, true}}),
          .outputs = recurrent_outputs(),
          .attributes = {{"key_heads", 0, true}, {"rule", "gated_delta"}},
          .adapter = factory_of<LinearAttention>,
          .infer = LinearAttention::infer};
}

OpDef gated_norm_op() {
  return {.domain = kDomain,
          .type = "GatedNorm",
          .inputs = {{"x", kFloat32}, {"gate", kFloat32}, {"weight", kFloat32}},
          .outputs = {{"y", kFloat32}},
          .attributes = {{"epsilon", 1e-6f}, {"gate_first", 0}},
          .adapter = factory_of<GatedNorm>,
          .infer = infer_like<0>};
}

}  // namespace catlass
