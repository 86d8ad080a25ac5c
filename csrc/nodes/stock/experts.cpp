// MoE and QMoE: the choice of experts and both of their projections, in one node.
#include <cmath>
#include <numeric>

#include "core/buffer.h"
#include "nodes/experts_adapter.h"
#include "nodes/stock/stock.h"
#include "nodes/stock/widened.h"

namespace catlass {
namespace {

constexpr size_t kAbsent = WeightInput::kAbsent;

struct Projection {
  size_t weight, scales, bias, zero_points;
  const char* bits;
};

struct Form {
  Projection first, second;
  size_t router_weights;
};

constexpr Form kFloatForm = {{2, kAbsent, 3, kAbsent, nullptr}, {4, kAbsent, 5, kAbsent, nullptr}, kAbsent};
constexpr Form kQuantizedForm = {
    {2, 3, 4, 11, "fc1_expert_weight_bits"}, {5, 6, 7, 12, "fc2_expert_weight_bits"}, 14};

int64_t count_experts(const Node& node) {
  if (!node.input(2).constant) decline("its weights are not constants");
  if (node.input(2).shape.rank() != 3) decline("its weights do not have three axes");
  return node.input(2).shape[0];
}

// The experts' rows, end to end.
WeightView view_experts(int64_t bits, int64_t block_size, const Tensor& values, const Tensor& scales,
                        const Tensor& zero_points) {
  const int64_t rows = values.shape.rows();
  if (bits == 0) return view_matrix({values.dtype, {rows, values.shape[2]}, values.data}, false);
  const int64_t k = values.shape[2] * 8 / bits;
  const bool per_channel = scales.shape.rank() == 2;
  if (k % (per_channel ? 16 : std::max<int64_t>(block_size, 16)) != 0)
    decline("its rows are not whole blocks");
  if (!per_channel) return view_blocked_weight({rows, k, bits, block_size}, values, scales, zero_points);
  WeightView view = view_blocked_weight({rows, k, bits, k % 32 ? 16 : 32, true}, values, scales, {});
  if (zero_points) {
    // Here the zero points of several rows share a byte.
    if (zero_points.shape.count() * 8 != rows * bits) decline("its zero points are padded");
    view.zero_points = {
        .data = zero_points.data, .bits = static_cast<int>(bits), .row_stride = 1, .column_stride = 0};
  }
  return view;
}

class Mixture final : public ExpertsAdapter {
 public:
  Mixture(const Node& node, const KernelChoice& choice, const Form& form)
      : ExpertsAdapter(choice, count_experts(node)),
        form_(form),
        router_(choice.helper<RouterKernel>()),
        top_k_(node.integer("k")),
        normalizes_(node.integer("normalize_routing_weights") == 1) {
    read_activation(node);
    add_projection(node, form.first, 0);
    if (fixed_.gated) add_projection(node, form.first, 1);
    add_projection(node, form.second, -1);
    first_bias_ = read_bias(node, form.first, interleaved_);
    second_bias_ = read_bias(node, form.second, false);
    if (!form.first.bits) {
      if (node.input(0).dtype == DType::kFloat32 && !choice.wanted())
        decline("the CPU provider is as fast in fp32");
      return;
    }
    if (node.integer("weights_prepacked") == 1) decline("its weights are packed for another provider");
    // The op allows int8 activations for blocks of 8 bits at any level.
    const bool has_wide_blocks = bits_of(node, form.first) == 8 && bits_of(node, form.second) == 8 &&
                                 node.input(form.first.scales).shape.rank() == 3;
    fixed_.compute = choice.options.compute.value_or(
        has_wide_blocks || node.integer("accuracy_level") == kInt8Level ? Compute::kInt8 : Compute::kFp32);
  }

  void run(const Call& call) const override {
    Widened floats(call);
    WeightPtr weights[3];
    for (size_t part = 0; part < weights_.size(); ++part) weights[part] = weights_[part].get(call);
    const WeightPtr& down = weights[weights_.size() - 1];
    const Tensor x = floats.input(0);
    if (x.shape.rank() < 2 || x.shape[-1] != weights[0]->k || down->n != weights[0]->k ||
        down->k != weights[0]->n) {
      fail("the input has shape ", x.shape, ", but fc1 turns ", weights[0]->k, " elements into ",
           weights[0]->n, ", and fc2 ", down->k, " into ", down->n);
    }
    const int64_t tokens = x.shape.rows();
    std::vector<float> mix;
    const std::vector<int64_t> chosen = route(call, floats, tokens, mix);
    const Tensor experts = {DType::kInt64, {tokens, top_k_}, chosen.data()};

    const Buffer<float> inner(checked_product(std::ssize(chosen), down->k));
    LinearArgs first = fixed_, second;
    first.x = x;
    first.parts = {weights, weights_.size() - 1};
    first.bias = by_expert(first_bias_);
    first.y = inner.data();
    second.x = {DType::kFloat32, {tokens, top_k_, down->k}, inner.data()};
    second.parts = {&down, 1};
    second.bias = by_expert(second_bias_);
    second.compute = fixed_.compute;
    second.y = floats.output(0, x.shape, call.input(0).dtype);
    multiply_all(call, first, experts, top_k_);
    multiply_and_mix(call, second, experts, {DType::kFloat32, experts.shape, mix.data()}, {});
    floats.store_outputs();
  }

 private:
  static int64_t bits_of(const Node& node, const Projection& projection) {
    if (!projection.bits) return 0;
    const int64_t bits = node.integer(node.integer(projection.bits) ? projection.bits : "expert_weight_bits");
    if (bits != 2 && bits != 4 && bits != 8) decline("its weights have ", bits, " bits, and not 2, 4 or 8");
    return bits;
  }

  void read_activation(const Node& node) {
    const std::string& name = node.text("activation_type");
    const std::map<std::string, Activation> known = {
        {"identity", Activation::kNone}, {"relu", Activation::kRelu}, {"gelu", Activation::kGelu},
        {"geglu", Activation::kGelu},    {"silu", Activation::kSilu}, {"swiglu", Activation::kSilu}};
    if (!known.contains(name)) decline("the activation ", name, " is not supported");
    fixed_.activation = known.at(name);
    fixed_.gated = name.ends_with("glu");
    const int64_t fusion = node.integer("swiglu_fusion");
    if (fixed_.gated && fusion != 1 && fusion != 2) decline("its gate has a weight of its own");
    interleaved_ = fixed_.gated && fusion == 1;
    const ClampedSwiGlu clamped = {node.real("activation_alpha"), node.real("activation_beta"),
                                   node.real("swiglu_limit")};
    if (name == "swiglu" && (clamped.alpha != 1 || clamped.beta != 0 || clamped.limit != INFINITY)) {
      if (!(clamped.limit > 0)) decline("its swiglu_limit is not positive");
      fixed_.clamped = clamped;
    }
  }

  // `part` is 0 for a gate, 1 for an up projection, and -1 for all rows.
  void add_projection(const Node& node, const Projection& projection, int64_t part) {
    const StaticInput& weight = node.input(projection.weight);
    if (!weight.constant || (projection.bits && !node.input(projection.scales).constant))
      decline("its weights are not constants");
    const bool is_half = fixed_.gated && part >= 0;
    if (weight.shape.rank() != 3 || weight.shape[0] != count_ || (is_half && weight.shape[1] % 2 != 0))
      fail("a weight has shape ", weight.shape, ", but needs [", count_, " experts, rows, columns]");
    const int64_t bits = bits_of(node, projection), block_size = bits ? node.integer("block_size") : 0;
    const auto view = [=](const auto&... tensors) { return view_experts(bits, block_size, tensors...); };
    add_experts(node, {projection.weight, projection.scales, projection.zero_points}, view,
                [=, this](const WeightView& rows) {
                  if (!is_half) return rows;
                  return interleaved_ ? rows.only_rows({part, rows.n}, 2)
                                      : rows.only_rows(share(rows.n, 2, part));
                });
  }

  // A constant bias in fp32, with each expert's gates first. A run reads only the chosen experts' part of it.
  std::vector<float> read_bias(const Node& node, const Projection& projection, bool interleaved) const {
    const StaticInput& bias = node.input(projection.bias);
    if (!bias) return {};
    if (!bias.constant) decline("its biases are not constants");
    const int64_t rows = node.input(projection.weight).shape[1];
    require_shape("a bias", bias, {count_, rows});
    std::vector<float> sorted(bias.shape.count());
    for (int64_t i = 0; i < std::ssize(sorted); ++i) {
      const int64_t row = i % rows, place = interleaved ? row % 2 * (rows / 2) + row / 2 : row;
      sorted[i - row + place] = read_float(bias.data, bias.dtype, i);
    }
    return sorted;
  }

  Tensor by_expert(const std::vector<float>& bias) const {
    return bias.empty() ? Tensor{}
                        : Tensor{DType::kFloat32, {count_, std::ssize(bias) / count_}, bias.data()};
  }

  std::vector<int64_t> route(const Call& call, Widened& floats, int64_t tokens,
                             std::vector<float>& mix) const {
    const Tensor given = floats.input(form_.router_weights);
    RouterArgs args = {.logits = floats.input(1), .bias = {}, .top_k = top_k_};
    require_shape("router_probs", args.logits, {tokens, count_});
    require_shape("router_weights", given, {tokens, count_});
    // The CPU provider's QMoE normalizes a softmax whatever the attribute says, and its MoE does not.
    args.normalize = normalizes_ || form_.first.bits;
    args.check();
    std::vector<int64_t> chosen(checked_product(tokens, top_k_));
    mix.resize(chosen.size());
    args.mix = mix.data();
    args.chosen = chosen.data();
    router_->run(args, call);
    for (int64_t token = 0; given && token < tokens; ++token) {
      const std::span weights = std::span(mix).subspan(token * top_k_, top_k_);
      for (int64_t i = 0; i < top_k_; ++i)
        weights[i] = floats_of(given)[token * count_ + chosen[token * top_k_ + i]];
      const float total = normalizes_ ? std::reduce(weights.begin(), weights.end()) : 1;
      for (float& weight : weights) weight = total == 0 ? 0 : weight / total;
    }
    return chosen;
  }

  const Form& form_;
  std::unique_ptr<RouterKernel> router_;
  int64_t top_k_;
  bool normalizes_;
  bool interleaved_ = false;
  std::vector<float> first_bias_, second_bias_;
};

}  // namespace

std::vector<OpDef> mixture_ops() {
  const std::vector<DType> codes = {DType::kUint8};
  const OpDef floats = {.domain = kMicrosoft,
                        .type = "MoE",
                        .inputs = {{"input", kFloats},
                                   {"router_probs", kFloats},
                                   {"fc1_experts_weights", kFloats},
                                   {"fc1_experts_bias", kFloats, true},
                                   {"fc2_experts_weights", kFloats},
                                   {"fc2_experts_bias", kFloats, true},
                                   unsupported("fc3_experts_weights")},
                        .outputs = {{"output", kFloats}},
                        .attributes = {{"k", 1},
                                       {"normalize_routing_weights", 0},
                                       {"activation_type", "relu"},
                                       {"activation_alpha", 1.0f},
                                       {"activation_beta", 0.0f},
                                       {"swiglu_limit", INFINITY},
                                       {"swiglu_fusion", 0},
                                       fixed("swiglu_limit_after_activation", 0),
                                       fixed("use_sparse_mixer", 0)},
                        .adapter = factory_of<Mixture, kFloatForm>};
  OpDef quantized = floats;
  quantized.type = "QMoE";
  quantized.inputs = {{"input", kFloats},
                      {"router_probs", kFloats},
                      {"fc1_experts_weights", codes},
                      {"fc1_scales", kFloats},
                      {"fc1_experts_bias", kFloats, true},
                      {"fc2_experts_weights", codes},
                      {"fc2_scales", kFloats},
                      {"fc2_experts_bias", kFloats, true},
                      unsupported("fc3_experts_weights"),
                      unsupported("fc3_scales"),
                      unsupported("fc3_experts_bias"),
                      {"fc1_zero_points", codes, true},
                      {"fc2_zero_points", codes, true},
                      unsupported("fc3_zero_points"),
                      {"router_weights", kFloats, true}};
  quantized.attributes.insert(quantized.attributes.end(), {{"expert_weight_bits", 4},
                                                           nonzero("fc1_expert_weight_bits", 0),
                                                           nonzero("fc2_expert_weight_bits", 0),
                                                           {"block_size", 0},
                                                           {"accuracy_level", 0},
                                                           fixed("quant_type", "int"),
                                                           {"weights_prepacked", -1}});
  quantized.adapter = factory_of<Mixture, kQuantizedForm>;
  return {floats, quantized};
}

}  // namespace catlass
