#include "ep/patterns/layers.h"

#include "ep/read.h"
#include "nodes/stock/layer.h"

namespace catlass::ep {
namespace {

float real(const GraphNode& node, const char* name, float fallback) {
  return std::get<float>(read_attribute(*node.api, AttributeDef{name, fallback}, node.attribute(name)));
}

bool is_static(const StaticInput& value) {
  return value.has_shape && value.shape.rank() > 0 && std::ranges::min(value.shape) > 0;
}

// A matmul of an input with a constant float matrix, and what has been taken in behind it.
struct Product {
  GraphNode node;
  GraphValue x;
  bool is_transposed;
  int64_t k;
  int64_t n;
  Tail tail;  // its nodes include the matmul
};

struct Norm {
  std::vector<GraphNode> nodes;
  GraphValue x;
  GraphValue scale;
  GraphValue bias;
  float epsilon;
};

class LayerMatch {
 public:
  LayerMatch(const MayJoin& may_join, SymbolicShapes& shapes) : may_join_(may_join), shapes_(shapes) {}

  std::optional<Group> find(const GraphNode& node) {
    const std::optional<Product> first = read_product(node);
    if (!first) return {};
    parts_ = {*first};
    end_ = first->tail;
    const std::vector<Product> siblings = siblings_of(*first);
    if (take_gate(siblings) || take_halves() || end_->activation != Activation::kNone) {
      activation_ = end_->activation;
      take_last_product();
    }
    if (!end_->take_residual() && activation_ == Activation::kNone) take_siblings(siblings);
    take_norm();
    const Group found = group();
    return found.others.empty() ? std::nullopt : std::optional(found);
  }

 private:
  // With its bias and activation.
  std::optional<Product> read_product(const GraphNode& node, bool takes_activation = true) const {
    const bool is_gemm = node.is("Gemm");
    if (!is_gemm && !node.is("MatMul")) return {};
    const StaticInput weight = node.input(1).declared();
    if (!node.input(1).is_constant() || !is_float(weight.dtype) || weight.shape.rank() != 2 ||
        !is_static(weight) || node.input(0).is_constant() || !may_join_(node))
      return {};
    const bool is_transposed = is_gemm && node.integer("transB", 0) != 0;
    const int64_t n = weight.shape[is_transposed ? 0 : 1];
    Product product = {node,
                       node.input(0),
                       is_transposed,
                       weight.shape[is_transposed ? 1 : 0],
                       n,
                       Tail(node.output(), n, may_join_)};
    product.tail.nodes = {node};
    if (is_gemm && !read_gemm(product)) return {};
    if (takes_activation || !is_activation_with_bias(node.output().only_user())) product.tail.take_bias();
    if (takes_activation) product.tail.take_activation();
    return product;
  }

  static bool is_activation_with_bias(const MaybeNode& node) { return node && !node->is("Add"); }

  bool read_gemm(Product& product) const {
    const GraphNode& gemm = product.node;
    const GraphValue bias = gemm.input(2);
    if (gemm.since_version() < 7 || gemm.since_version() > 13 || gemm.integer("transA", 0) != 0 ||
        real(gemm, "alpha", 1) != 1 || real(gemm, "beta", 1) != 1 ||
        (bias.handle && !is_constant_row(bias, product.n)))
      return false;
    product.tail.bias = bias;
    // Where all sizes are fixed, onnxruntime has turned a MatMul and its bias into a Gemm between two
    // Reshapes.
    const MaybeNode before = made_by(product.x, "Reshape");
    const MaybeNode after = used_only_by(gemm, "Reshape");
    if (!before || !after || !product.x.only_user() || !may_join_(*before) ||
        !before->input(1).is_constant() || !after->input(1).is_constant())
      return true;
    const StaticInput x = before->input(0).declared();
    const bool keeps_axes = is_static(x) && x.shape[-1] == product.k &&
                            after->output().declared().shape == x.shape.with(-1, product.n);
    if (keeps_axes && product.tail.take({after}, after->output())) {
      product.tail.nodes.push_back(*before);
      product.x = before->input(0);
    }
    return true;
  }

  std::optional<Product> product_of(const GraphValue& x, const GraphNode& user, bool takes_activation) const {
    const MaybeNode node = user.is("Reshape") ? used_only_by(user, "Gemm") : user;
    const std::optional<Product> product = node ? read_product(*node, takes_activation) : std::nullopt;
    return product && product->x == x ? product : std::nullopt;
  }

  // The other products of the same input.
  std::vector<Product> siblings_of(const Product& first) const {
    std::vector<Product> siblings;
    for (const GraphNode& user : first.x.users()) {
      const std::optional<Product> product = product_of(first.x, user, /*takes_activation=*/true);
      if (product && product->node.handle != first.node.handle && product->k == first.k)
        siblings.push_back(*product);
    }
    return siblings;
  }

  // activation(gate) * up, where the first product is one of the two.
  bool take_gate(const std::vector<Product>& siblings) {
    const MaybeNode product = end_->output.only_user();
    if (!product || !product->is("Mul")) return false;
    for (const Product& sibling : siblings) {
      const bool first_gates = end_->activation != Activation::kNone;
      const Product gate = first_gates ? parts_[0] : sibling;
      const Product up = first_gates ? sibling : parts_[0];
      const MaybeNode user = sibling.tail.output.only_user();
      if (!user || user->handle != product->handle || gate.n != up.n ||
          gate.tail.activation == Activation::kNone || up.tail.activation != Activation::kNone)
        continue;
      Tail gated = gate.tail;
      if (!gated.take({product}, product->output())) return false;
      gated.nodes = gated.nodes + up.tail.nodes;
      parts_ = {gate, up};
      end_ = gated;
      gating_ = layer::kSecondMatmul;
      return true;
    }
    return false;
  }

  // The two halves of the last axis of the product's result, with the nodes that cut them.
  std::vector<GraphValue> halves_of(const GraphValue& whole, std::vector<MaybeNode>& nodes) const {
    const int64_t n = parts_[0].n;
    const Sizes shape = shapes_.shape(whole);
    const auto is_last = [&](int64_t axis) {
      return axis == -1 || (shape && axis == std::ssize(*shape) - 1);
    };
    if (n % 2 != 0) return {};
    if (const MaybeNode split = whole.only_user(); split && split->is("Split")) {
      const bool states_sizes = split->input(1).handle || split->attribute("split");
      if (split->outputs().size() != 2 || !is_last(split->integer("axis", 0)) ||
          (states_sizes && shapes_.numbers(*split, 1, "split") != Integers{n / 2, n / 2}))
        return {};
      nodes = {split};
      return split->outputs();
    }
    nodes.resize(2);
    for (const GraphNode& slice : whole.users()) {
      if (!slice.is("Slice") || slice.input(0) != whole) continue;
      const auto number = [&](size_t input) -> std::optional<int64_t> {
        const std::optional<Size> size = shapes_.only_element(slice.input(input));
        return size && size->is_number() ? std::optional(size->factor) : std::nullopt;
      };
      if (!number(3) || !is_last(*number(3)) || (slice.input(4).handle && number(4) != 1)) return {};
      if (number(1) == 0 && number(2) == n / 2) nodes[0] = slice;
      if (number(1) == n / 2 && number(2) >= n) nodes[1] = slice;
    }
    if (!nodes[0] || !nodes[1]) return {};
    return {nodes[0]->output(), nodes[1]->output()};
  }

  // activation(one half) * the other half
  bool take_halves() {
    if (end_->activation != Activation::kNone) return false;
    std::vector<MaybeNode> nodes;
    const std::vector<GraphValue> halves = halves_of(end_->output, nodes);
    for (size_t half = 0; half < halves.size(); ++half) {
      Tail gate(halves[half], parts_[0].n / 2, may_join_);
      const MaybeNode product = gate.take_activation() ? gate.output.only_user() : std::nullopt;
      if (!product || !product->is("Mul") || std::ranges::count(product->inputs(), halves[1 - half]) == 0)
        continue;
      nodes.insert(nodes.end(), gate.nodes.begin(), gate.nodes.end());
      nodes.push_back(product);
      add_shape_arithmetic(end_->output, nodes);
      if (!end_->take(nodes, product->output())) return false;
      end_->activation = gate.activation;
      gating_ = half == 0 ? layer::kSecondHalf : layer::kFirstHalf;
      return true;
    }
    return false;
  }

  // Adds the nodes that compute, from the shape of `whole`, where to cut it.
  static void add_shape_arithmetic(const GraphValue& whole, std::vector<MaybeNode>& nodes) {
    const auto add_users = [&](const GraphValue& value) {
      for (const GraphNode& user : value.users()) {
        const auto is_user = [&](const MaybeNode& node) { return node->handle == user.handle; };
        const auto is_known = [&](const GraphValue& input) {
          const MaybeNode source = input.producer();
          const auto is_source = [&](const MaybeNode& node) { return node->handle == source->handle; };
          return input == whole || input.is_constant() || (source && std::ranges::any_of(nodes, is_source));
        };
        if (user.output().declared().dtype == DType::kInt64 && std::ranges::none_of(nodes, is_user) &&
            std::ranges::all_of(user.inputs(), is_known))
          nodes.push_back(user);
      }
    };
    size_t next = nodes.size();
    add_users(whole);
    while (next < nodes.size()) add_users(nodes[next++]->output());
  }

  void take_last_product() {
    const MaybeNode user = end_->output.only_user();
    const std::optional<Product> last =
        user ? product_of(end_->output, *user, /*takes_activation=*/false) : std::nullopt;
    const bool has_halves = gating_ == layer::kSecondHalf || gating_ == layer::kFirstHalf;
    if (!last || last->k != parts_[0].n / (has_halves ? 2 : 1)) return;
    last_ = last;
    const std::vector<GraphNode> before = end_->nodes;
    end_ = last->tail;
    end_->nodes = before + end_->nodes;
  }

  // Such as the keys and values beside the queries. A product with more behind it gets a group of its own.
  void take_siblings(const std::vector<Product>& siblings) {
    for (const Product& sibling : siblings) {
      Tail longer = sibling.tail;
      if (parts_.size() == LinearArgs::kMostParts || longer.activation != Activation::kNone ||
          longer.take_residual())
        continue;
      parts_.push_back(sibling);
      end_->nodes = end_->nodes + sibling.tail.nodes;
    }
  }

  bool is_last_axis(int64_t axis, const GraphValue& x) const {
    if (axis == -1) return true;
    const Sizes shape = shapes_.shape(x);
    return shape && axis == std::ssize(*shape) - 1;
  }

  std::optional<Norm> read_norm(const GraphValue& normed) const {
    const MaybeNode node = made_by(normed, "LayerNormalization");
    if (!node) return read_spelled_norm(normed);
    if (node->outputs().size() != 1 || node->since_version() > 17 || node->integer("stash_type", 1) != 1 ||
        !is_last_axis(node->integer("axis", -1), node->input(0)))
      return {};
    return Norm{{*node}, node->input(0), node->input(1), node->input(2), real(*node, "epsilon", 1e-5f)};
  }

  // (x - mean) / sqrt(mean of (x - mean)^2 + epsilon) * scale + bias, as files before opset 17 have it.
  std::optional<Norm> read_spelled_norm(const GraphValue& normed) const {
    const MaybeNode shifted = made_by(normed, "Add");
    const MaybeNode scaled = made_by(shifted ? shifted->input(0) : normed, "Mul");
    const MaybeNode unit = made_by(input_of(scaled, 0), "Div");
    const MaybeNode centred = made_by(input_of(unit, 0), "Sub");
    const MaybeNode mean = made_by(input_of(centred, 1), "ReduceMean");
    const MaybeNode root = made_by(input_of(unit, 1), "Sqrt");
    const MaybeNode sum = made_by(input_of(root, 0), "Add");
    const MaybeNode variance = made_by(input_of(sum, 0), "ReduceMean");
    const MaybeNode square = made_by(input_of(variance, 0), "Pow");
    if (!mean || !square) return {};
    const GraphValue x = centred->input(0);
    const auto reduces_rows = [&](const GraphNode& node) {
      const std::optional<Integers> axes = shapes_.numbers(node, 1, "axes");
      return axes && axes->size() == 1 && is_last_axis(axes->front(), x) && node.integer("keepdims", 1) == 1;
    };
    const std::optional<float> epsilon = constant_number(sum->input(1));
    if (mean->input(0) != x || square->input(0) != centred->output() ||
        constant_number(square->input(1)) != 2 || !epsilon || !reduces_rows(*mean) ||
        !reduces_rows(*variance))
      return {};
    Tail rest(mean->output(), parts_[0].k, may_join_);
    std::vector<MaybeNode> nodes = {centred, square, variance, sum, root, unit, scaled};
    if (shifted) nodes.push_back(shifted);
    if (!rest.take(nodes, normed)) return {};
    rest.nodes.push_back(*mean);
    return Norm{rest.nodes, x, scaled->input(1), shifted ? shifted->input(1) : GraphValue{x.api, nullptr},
                *epsilon};
  }

  void take_norm() {
    const GraphValue& normed = parts_[0].x;
    const int64_t k = parts_[0].k;
    const std::optional<Norm> norm = read_norm(normed);
    if (!norm || !std::ranges::all_of(norm->nodes, may_join_) || norm->x.is_constant() ||
        !(norm->epsilon >= 0) || !is_constant_row(norm->scale, k) ||
        (norm->bias.handle && !is_constant_row(norm->bias, k)) ||
        norm->x.declared().dtype != normed.declared().dtype)
      return;
    const auto is_member = [&](const GraphNode& user) {
      return std::ranges::count(end_->nodes, user.handle, &GraphNode::handle) > 0;
    };
    const bool is_read_outside = normed.is_graph_output() || !std::ranges::all_of(normed.users(), is_member);
    const GraphValue& residual = end_->residual;
    // Any other residual might be computed from the norm's output, and the group would then wait for itself.
    if (is_read_outside && residual.handle && residual != normed && residual != norm->x) return;
    if (residual == normed && (last_ ? last_->n : parts_[0].n) != k) return;
    if (residual == normed && !last_ && gating_ != layer::kNoGating) return;
    norm_ = norm;
    gives_norm_ = is_read_outside;
  }

  Group group() const {
    const GraphNode& main = parts_[0].node;
    const GraphValue absent = {main.api, nullptr};
    Group group = {&layer::op(main.is("Gemm")), main, {}, std::vector(layer::kInputs, absent)};
    group.outputs.resize(layer::kNormOutput + 1, absent);
    Integers transposed;
    const auto add_weight = [&](const Product& product, size_t input) {
      group.inputs[input] = product.node.input(1);
      group.inputs[input + 1] = product.tail.bias;
      if (product.is_transposed) transposed.push_back(input);
    };
    for (size_t part = 0; part < parts_.size(); ++part) {
      add_weight(parts_[part], layer::weight_input(part));
      if (gating_ == layer::kNoGating) group.outputs[part] = parts_[part].tail.output;
    }
    if (last_) add_weight(*last_, layer::kLastWeight);
    group.outputs[0] = end_->output;
    group.inputs[layer::kX] = norm_ ? norm_->x : parts_[0].x;
    const bool adds_norm = norm_ && end_->residual == parts_[0].x;
    if (!adds_norm) group.inputs[layer::kResidual] = end_->residual;
    group.others = end_->nodes;
    std::erase_if(group.others, [&](const GraphNode& node) { return node.handle == main.handle; });
    if (norm_) {
      group.others = group.others + norm_->nodes;
      group.inputs[layer::kNormScale] = norm_->scale;
      group.inputs[layer::kNormBias] = norm_->bias;
      if (gives_norm_) group.outputs[layer::kNormOutput] = parts_[0].x;
    }
    group.attributes = {{"transposed", transposed},
                        {"activation", kActivationNames[static_cast<int>(activation_)]},
                        {"gating", gating_},
                        {"epsilon", norm_ ? norm_->epsilon : 0.0f},
                        {"adds_norm", int64_t{adds_norm}}};
    return group;
  }

  const MayJoin& may_join_;
  SymbolicShapes& shapes_;
  std::optional<Norm> norm_;
  bool gives_norm_ = false;
  std::vector<Product> parts_;
  Activation activation_ = Activation::kNone;
  int64_t gating_ = layer::kNoGating;
  std::optional<Product> last_;
  std::optional<Tail> end_;  // leads to the first output, and holds all nodes but the norm's
};

}  // namespace

std::optional<Group> match_layer(const GraphNode& node, const MayJoin& may_join, SymbolicShapes& shapes) {
  return LayerMatch(may_join, shapes).find(node);
}

}  // namespace catlass::ep
