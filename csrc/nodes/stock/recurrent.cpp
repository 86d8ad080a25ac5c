// onnxruntime's ops for layers that carry a state of fixed size, two of which ONNX has adopted.
#include "nodes/stock/stock.h"
#include "nodes/stock/widened.h"

namespace catlass {
namespace {

constexpr int kOnnxVersion = 27;

class CausalConv final : public KernelAdapter<CausalConvKernel> {
 public:
  enum : size_t { kX, kWeight, kBias, kPast };

  CausalConv(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), is_silu_(node.choice("activation", std::array{"none", "silu", "swish"}) > 0) {}

  void run(const Call& call) const override {
    Widened floats(call);
    const Tensor x = floats.input(kX), weight = floats.input(kWeight), bias = floats.input(kBias),
                 past = floats.input(kPast);
    if (x.shape.rank() != 3) fail("the input has shape ", x.shape, ", but needs [batch, channels, tokens]");
    CausalConvArgs args;
    args.channels = x.shape[1];
    args.taps = weight.shape.rank() == 3 ? std::clamp<int64_t>(weight.shape[2], 1, kMaxTaps) : 1;
    const Shape state = x.shape.with(2, args.taps - 1);
    require_shape("the weight", weight, {args.channels, 1, args.taps});
    require_shape("the bias", bias, {args.channels});
    require_shape("past_state", past, state);
    args.tokens = TokenRuns::padded(x.shape[0], x.shape[2]);
    args.x = floats_of(x);
    args.weight = floats_of(weight);
    args.bias = floats_of(bias);
    args.past = floats_of(past);
    args.activation = is_silu_ ? Activation::kSilu : Activation::kNone;
    args.channels_first = true;
    args.y = floats.output(0, x.shape, call.input(kX).dtype);
    args.present = floats.output(1, state, call.input(kX).dtype);
    if (x.shape.count(0, 2) > 0) kernel_->run(args, call);
    floats.store_outputs();
  }

 private:
  bool is_silu_;
};

// What LinearAttention and GatedDeltaNet have in common.
class Recurrence : public KernelAdapter<LinearAttentionKernel> {
 protected:
  Recurrence(const Node& node, const KernelChoice& choice, size_t decays, size_t rates)
      : KernelAdapter(choice), scale_(node.real("scale")) {
    const int rule = node.choice("update_rule", std::array{"linear", "gated", "delta", "gated_delta"});
    decays_ = rule % 2 ? decays : SIZE_MAX;
    rates_ = rule / 2 ? rates : SIZE_MAX;
    for (const size_t index : {decays_, rates_}) {
      if (index != SIZE_MAX && !node.input(index)) decline("its update_rule needs an input that it lacks");
    }
  }

  // With the sizes, the tokens and the operands set. `tokens` has the shape of all axes but those of a head.
  void finish(const Call& call, Widened& floats, Shape tokens, LinearAttentionArgs& args) const {
    const Tensor decays = floats.input(decays_), rates = floats.input(rates_);
    tokens.append(args.heads);
    args.has_one_rate = rates && rates.shape == tokens.with(-1, 1);
    require_shape("decay", decays, tokens);
    if (!args.has_one_rate) require_shape("beta", rates, tokens);
    args.decays = {floats_of(decays), args.heads};
    args.rates = {floats_of(rates), args.has_one_rate ? 1 : args.heads};
    args.corrects = rates_ != SIZE_MAX;
    args.scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<float>(args.key_size));
    run_and_report(args, call);
    floats.store_outputs();
  }

  size_t decays_, rates_;

 private:
  float scale_;
};

class LinearAttention final : public Recurrence {
 public:
  enum : size_t { kQ, kK, kV, kPast, kDecay, kBeta };

  LinearAttention(const Node& node, const KernelChoice& choice)
      : Recurrence(node, choice, kDecay, kBeta),
        q_heads_(node.integer("q_num_heads")),
        heads_(node.integer("kv_num_heads")),
        state_type_(node.output_types.size() > 1 ? node.output_types[1] : DType::kNone) {
    if (q_heads_ < 1 || heads_ < 1 || heads_ % q_heads_ != 0)
      decline("several queries share each of its states");
    if (!is_float(state_type_)) decline("it has no present state");
    const Shape& decay = node.input(decays_).shape;
    if (node.input(decays_) && (decay.rank() != 3 || decay[2] != heads_))
      decline("its decay may differ within a head");
  }

  void run(const Call& call) const override {
    Widened floats(call);
    const Tensor q = floats.input(kQ), k = floats.input(kK), v = floats.input(kV), past = floats.input(kPast);
    if (q.shape.rank() != 3 || k.shape.rank() != 3 || v.shape.rank() != 3)
      fail("query, key and value have shapes ", q.shape, ", ", k.shape, " and ", v.shape,
           ", but need three axes");
    LinearAttentionArgs args;
    args.heads = heads_;
    args.q_heads = q_heads_;
    args.key_size = q.shape[2] / q_heads_;
    args.value_size = v.shape[2] / heads_;
    args.k_heads = k.shape[2] / std::max<int64_t>(args.key_size, 1);
    args.check_heads();
    const Shape state = {q.shape[0], heads_, args.key_size, args.value_size};
    require_shape("query", q, q.shape.with(2, q_heads_ * args.key_size));
    require_shape("key", k, q.shape.with(2, args.k_heads * args.key_size));
    require_shape("value", v, q.shape.with(2, heads_ * args.value_size));
    require_shape("past_state", past, state);
    args.tokens = TokenRuns::padded(q.shape[0], q.shape[1]);
    args.q = {floats_of(q), q.shape[2]};
    args.k = {floats_of(k), k.shape[2]};
    args.v = {floats_of(v), v.shape[2]};
    args.past = floats_of(past);
    args.y = floats.output(0, v.shape, call.input(kQ).dtype);
    args.present = floats.output(1, state, state_type_);
    finish(call, floats, {q.shape[0], q.shape[1]}, args);
  }

 private:
  int64_t q_heads_, heads_;
  DType state_type_;
};

class GatedDeltaNet final : public Recurrence {
 public:
  enum : size_t { kQ, kK, kV, kEnds, kDecay, kBeta, kPast, kLogFactors, kStepBias };

  GatedDeltaNet(const Node& node, const KernelChoice& choice)
      : Recurrence(node, choice, kDecay, kBeta),
        has_steps_(node.text("gate_activation") != "none" && decays_ != SIZE_MAX),
        squashes_(node.choice("beta_activation", std::array{"none", "sigmoid"}) == 1),
        normalizes_(node.integer("qk_l2_norm") != 0),
        wants_state_(node.has_output(1)) {
    const std::string& gate = node.text("gate_activation");
    if (has_steps_ && gate != "softplus" && gate != "qwen")
      decline("gate_activation=", gate, " is not supported");
    if (has_steps_ && !(node.input(kLogFactors) && node.input(kStepBias)))
      decline("it lacks a_log or dt_bias");
    if (bool(node.input(kK)) != bool(node.input(kV))) decline("it has only one of key and value");
    const StaticInput &q = node.input(kQ), &decay = node.input(decays_);
    if (decay &&
        !(decay.has_shape && q.has_shape && decay.shape.rank() == q.shape.rank() - bool(node.input(kK))))
      decline("its decay may differ within a head");
  }

  void run(const Call& call) const override {
    Widened floats(call);
    const Tensor past = floats.input(kPast);
    LinearAttentionArgs args;
    const Shape tokens = read_operands(floats, past, args);
    args.tokens = read_sequences(call.input(kEnds), tokens, past);
    const Shape state = {args.tokens.sequences(), args.heads, args.value_size, args.key_size};
    require_shape("initial_state", past, state);
    std::vector<float> factors, unwanted(wants_state_ ? 0 : state.count());
    if (has_steps_) {
      require_shape("a_log", call.input(kLogFactors), {args.heads});
      require_shape("dt_bias", call.input(kStepBias), {args.heads});
      for (int64_t head = 0; head < args.heads; ++head)
        factors.push_back(-std::exp(floats_of(call.input(kLogFactors))[head]));
      args.decay_factors = factors.data();
      args.decay_bias = floats_of(call.input(kStepBias));
    }
    args.squashes_rates = squashes_ && rates_ != SIZE_MAX;
    args.normalizes = normalizes_;
    args.past = floats_of(past);
    args.state_is_transposed = true;
    Shape y = tokens;
    for (const int64_t size : {args.heads, args.value_size}) y.append(size);
    args.y = floats.output(0, y, call.input(kQ).dtype);
    args.present = wants_state_ ? floats.output(1, state, DType::kFloat32) : unwanted.data();
    finish(call, floats, tokens, args);
  }

 private:
  // Returns the shape of the tokens' axes.
  static Shape read_operands(Widened& floats, const Tensor& past, LinearAttentionArgs& args) {
    const Tensor q = floats.input(kQ), k = floats.input(kK), v = floats.input(kV);
    const int axes = q.shape.rank() - (k ? 2 : 1);
    if (axes < 1 || axes > 2 || (k ? v.shape.rank() != q.shape.rank() : past.shape.rank() != 4))
      fail("query has shape ", q.shape,
           ", but needs one or two axes of tokens, and a value or an initial_state that fits");
    args.heads = k ? v.shape[-2] : past.shape[1];
    args.value_size = k ? v.shape[-1] : past.shape[2];
    args.key_size = k ? q.shape[-1] : past.shape[3];
    const int64_t values = checked_product(args.heads, args.value_size);
    args.q_heads = args.k_heads =
        k ? q.shape[-2] : (q.shape[-1] - values) / 2 / std::max<int64_t>(args.key_size, 1);
    args.check_heads();
    const int64_t keys = args.k_heads * args.key_size;
    if (k) {
      require_shape("key", k, q.shape);
      require_shape("value", v, q.shape.with(-2, args.heads).with(-1, args.value_size));
      args.q = {floats_of(q), keys};
      args.k = {floats_of(k), keys};
      args.v = {floats_of(v), values};
    } else {
      require_shape("query", q, q.shape.with(-1, 2 * keys + values));
      args.q = args.k = args.v = {floats_of(q), q.shape[-1]};
      if (q.shape.count() > 0) args.k.data += keys, args.v.data += 2 * keys;
    }
    return Shape(std::span(q.shape.begin(), axes));
  }

  static TokenRuns read_sequences(const Tensor& ends, const Shape& tokens, const Tensor& past) {
    if (!ends) {
      const int64_t batch = tokens.rank() == 2 ? tokens[0] : past.shape.rank() == 4 ? past.shape[0] : 0;
      if (tokens.rank() == 1 && (batch == 0 || tokens[0] % batch != 0))
        fail("without cu_seqlens, the sequences of initial_state must share the ", tokens[0],
             " tokens evenly");
      return TokenRuns::padded(batch, tokens.rank() == 2 ? tokens[1] : tokens[0] / batch);
    }
    const std::vector<int64_t> lengths = lengths_between(ends);
    return TokenRuns::ragged({DType::kInt64, {std::ssize(lengths)}, lengths.data()}, tokens.count());
  }

  bool has_steps_, squashes_, normalizes_, wants_state_;
};

// It has a few numbers for each token, which are worth no kernel of their own.
class Gates final : public Adapter {
 public:
  enum : size_t { kA, kStepBias, kFactors, kB };

  Gates(const Node& node, const KernelChoice& choice)
      : is_reference_(choice.name == "reference"), wants_rates_(node.has_output(1)) {
    if (wants_rates_ && !node.input(kB)) decline("it has the output beta, but not the input b");
  }

  static std::vector<KernelName> kernels() {
    return {{"basic", "in fp32, on one thread"}, {"reference", "the same in float64"}};
  }

  void run(const Call& call) const override {
    Widened floats(call);
    const Tensor a = floats.input(kA), b = floats.input(kB);
    if (a.shape.rank() == 0) fail("a has no axis, but needs [..., heads]");
    require_shape("b", b, a.shape);
    require_shape("dt_bias", call.input(kStepBias), {a.shape[-1]});
    require_shape("decay_scale", call.input(kFactors), {a.shape[-1]});
    LinearAttentionArgs args;
    args.decays = {floats_of(a), a.shape[-1]};
    args.rates = {floats_of(b), a.shape[-1]};
    args.decay_bias = floats_of(call.input(kStepBias));
    args.decay_factors = floats_of(call.input(kFactors));
    args.squashes_rates = true;
    float* decays = floats.output(0, a.shape, call.input(kA).dtype);
    float* rates = wants_rates_ ? floats.output(1, a.shape, call.input(kA).dtype) : nullptr;
    const auto store = [&](int64_t index, auto gates) {
      decays[index] = static_cast<float>(gates.log_decay);
      if (rates) rates[index] = static_cast<float>(gates.rate);
    };
    for (int64_t i = 0, heads = a.shape[-1]; i < a.shape.count(); ++i)
      is_reference_ ? store(i, args.gates<double>(i / heads, i % heads))
                    : store(i, args.gates<float>(i / heads, i % heads));
    floats.store_outputs();
  }

 private:
  bool is_reference_, wants_rates_;
};

class GatedNorm final : public KernelAdapter<GatedNormKernel> {
 public:
  GatedNorm(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        epsilon_(node.real("epsilon")),
        activation_(node.choice("activation", std::array{"sigmoid", "silu", "swish"})
                        ? Activation::kSilu
                        : Activation::kSigmoid) {}

  void run(const Call& call) const override {
    Widened floats(call);
    const Tensor x = floats.input(0), weight = floats.input(1), gate = floats.input(2);
    const int64_t size = weight.shape.count();
    if (x.shape.rank() == 0 || weight.shape.rank() != 1 || size == 0 || x.shape[-1] % size != 0)
      fail("scale has shape ", weight.shape, ", but needs one axis that divides the rows of X, of shape ",
           x.shape);
    require_shape("gate", gate, x.shape);
    float* y = floats.output(0, x.shape, call.input(0).dtype);
    if (x.shape.count() == 0) return;
    kernel_->run({x.shape.rows(), x.shape[-1] / size, size, floats_of(x), floats_of(gate), x.shape[-1],
                  floats_of(weight), 0, epsilon_, activation_, false, y},
                 call);
    floats.store_outputs();
  }

 private:
  float epsilon_;
  Activation activation_;
};

OpDef in_onnx(OpDef op) {
  op.domain = kOnnx;
  op.first_version = op.last_version = kOnnxVersion;
  return op;
}

}  // namespace

std::vector<OpDef> recurrent_ops() {
  const OpDef conv = {.domain = kMicrosoft,
                      .type = "CausalConvWithState",
                      .inputs = {{"input", kFloats},
                                 {"weight", kFloats},
                                 {"bias", kFloats, true},
                                 {"past_state", kFloats, true}},
                      .outputs = {{"output", kFloats}, {"present_state", kFloats}},
                      .attributes = {{"activation", "none"},
                                     fixed("ndim", 1),
                                     fixed("dilation", 1),
                                     fixed("channels_last", 0),
                                     fixed("state_channels_last", -1),
                                     fixed("state_length", 0),
                                     fixed("state_update_capacity", 0),
                                     fixed("input_channels", 0),
                                     fixed("input_channel_offset", 0),
                                     fixed("state_window", 0)},
                      .adapter = factory_of<CausalConv>};
  const OpDef attention = {.domain = kMicrosoft,
                           .type = "LinearAttention",
                           .inputs = {{"query", kFloats},
                                      {"key", kFloats},
                                      {"value", kFloats},
                                      {"past_state", kFloats, true},
                                      {"decay", kFloats, true},
                                      {"beta", kFloats, true}},
                           .outputs = {{"output", kFloats}, {"present_state", kFloats}},
                           .attributes = {{"q_num_heads", 0, true},
                                          {"kv_num_heads", 0, true},
                                          {"update_rule", "gated_delta"},
                                          {"scale", 0.0f},
                                          {"chunk_size", 64},
                                          fixed("state_window", 0)},
                           .adapter = factory_of<LinearAttention>};
  const OpDef delta = {.domain = kMicrosoft,
                       .type = "GatedDeltaNet",
                       .inputs = {{"query", kFloats},
                                  {"key", kFloats, true},
                                  {"value", kFloats, true},
                                  {"cu_seqlens", {DType::kInt32}, true},
                                  {"decay", kFloats, true},
                                  {"beta", kFloats, true},
                                  {"initial_state", kFloat32, true},
                                  {"a_log", kFloat32, true},
                                  {"dt_bias", kFloat32, true}},
                       .outputs = {{"output", kFloats}, {"final_state", kFloat32, true}},
                       .attributes = {{"update_rule", "gated_delta"},
                                      {"gate_activation", "none"},
                                      {"beta_activation", "none"},
                                      {"qk_l2_norm", 0},
                                      {"gate_lower_bound", -5.0f},
                                      {"scale", 0.0f},
                                      {"chunk_size", 64},
                                      fixed("state_update_capacity", 0)},
                       .adapter = factory_of<GatedDeltaNet>};
  const OpDef gates = {
      .domain = kMicrosoft,
      .type = "LinearAttentionGate",
      .inputs = {{"a", kFloats}, {"dt_bias", kFloat32}, {"decay_scale", kFloat32}, {"b", kFloats, true}},
      .outputs = {{"decay", kFloats}, {"beta", kFloats, true}},
      .attributes = {},
      .adapter = factory_of<Gates>};
  const OpDef norm = {.domain = kMicrosoft,
                      .type = "GatedRMSNorm",
                      .inputs = {{"X", kFloats}, {"scale", kFloats}, {"gate", kFloats}},
                      .outputs = {{"Y", kFloats}},
                      .attributes = {{"epsilon", 1e-5f}, {"activation", "silu"}},
                      .adapter = factory_of<GatedNorm>};
  return {conv, in_onnx(conv), attention, in_onnx(attention), delta, gates, norm};
}

}  // namespace catlass
