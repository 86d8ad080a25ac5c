#include "ep/precisions.h"

#include "cpu/block/rounded_weight.h"

namespace catlass::ep {
namespace {

// More than any model has between its input and its second convolution.
constexpr int kMostLeadingNodes = 48;

bool is_packed_attention(const GraphNode& node) {
  return node.domain() == "com.microsoft" && node.op_type() == "Attention";
}

// The length of the sums with the node's weight, or 0 if that has too few axes.
int64_t depth_of(const GraphNode& node, const Shape& weight) {
  if (weight.rank() < 2) return 0;
  if (node.is("Conv")) return weight.count(1, weight.rank());
  return weight[node.is("Gemm") && node.integer("transB", 0) != 0 ? -1 : -2];
}

// Whether at most one other weight lies between the graph's inputs and the node.
bool is_leading(const GraphNode& conv) {
  std::vector<GraphNode> before = {conv};
  for (size_t index = 0; index < before.size() && before.size() <= kMostLeadingNodes; ++index) {
    for (const GraphValue& input : before[index].inputs()) {
      const std::optional<GraphNode> source = input.producer();
      if (source && std::ranges::count(before, source->handle, &GraphNode::handle) == 0)
        before.push_back(*source);
    }
  }
  return before.size() <= kMostLeadingNodes && std::ranges::count_if(before, has_float_weight) <= 2;
}

// Whether a convolution makes a transformer's tokens: from sound, or from the patches of an image.
bool makes_tokens(const GraphNode& conv, const Shape& weight) {
  const bool cuts_patches =
      weight.rank() == 4 && weight[2] > 1 && conv.integers("strides") == Integers{weight[2], weight[3]};
  return (weight.rank() == 3 || cuts_patches) && is_leading(conv);
}

std::string why_stored(const GraphNode& node, const PrecisionRule& rule) {
  const StaticInput weight = node.input(1).read();
  if (node.is("Conv") && rule.key == "weights" && !makes_tokens(node, weight.shape))
    return "without a rule, only the convolutions that make a transformer's tokens are rounded";
  if (weight.shape.rank() < 2) return "its weight is not a matrix";
  return cpu::why_not_rounded(weight, depth_of(node, weight.shape), rule.precision);
}

bool is_rounded(const NodeRecord* record) {
  return record->weights.value_or(Precision::kStored) != Precision::kStored;
}

}  // namespace

bool asks_for_rounding(const Options& options) {
  const bool has_rules = !options.weights_op_rules.empty() || !options.weights_node_rules.empty() ||
                         !options.tuned_weights.empty();
  return has_rules || (!options.weights.empty() && options.weights != name_of(Precision::kStored));
}

bool has_float_weight(const GraphNode& node) {
  if (!node.is("MatMul") && !node.is("Gemm") && !node.is("Conv") && !is_packed_attention(node)) return false;
  return node.input(1).is_constant() && is_float(node.input(1).declared().dtype);
}

void note_precision(const GraphNode& node, const Options& options, NodeRecord& record) {
  const PrecisionRule rule = options.precision_for(record.op_type, record.label());
  record.weights_rule = rule.key;
  record.weights_asked = rule.precision;
  if (rule.precision == Precision::kStored) return;
  try {
    if (has_float_weight(node)) record.weights_note = why_stored(node, rule);
  } catch (const std::runtime_error& error) {
    // Such as a data file that cannot be read. Claiming the node meets the same error, and deals with it.
    record.weights_note = error.what();
  }
}

std::string precision_warning(const Options& options, const SessionRecord& session) {
  const std::vector<const NodeRecord*> nodes = session.nodes();
  std::vector<std::string> sentences;
  const auto check_effect = [&](const std::string& key, const std::string& value) {
    const auto obeys = [&](const NodeRecord* node) { return node->weights_rule == key && is_rounded(node); };
    if (!value.empty() && value != name_of(Precision::kStored) && std::ranges::none_of(nodes, obeys))
      sentences.push_back(concat("The option ", key, "=", value, " changes no node."));
  };
  check_effect("weights", options.weights);
  for (const auto& [op_type, value] : options.weights_op_rules) check_effect("weights.op." + op_type, value);
  for (const auto& [glob, value] : options.weights_node_rules) check_effect("weights.node." + glob, value);
  for (const auto& [name, precision] : options.tuned_weights) {
    if (std::ranges::count(nodes, name, &NodeRecord::label) > 0) continue;
    sentences.push_back(concat("The tuning file names the node '", name, "', which this model lacks."));
    break;
  }
  const auto has_note = [](const NodeRecord* node) { return !node->weights_note.empty(); };
  if (const auto first = std::ranges::find_if(nodes, has_note); first != nodes.end()) {
    sentences.push_back(
        concat("Weights that stay as they are stored: ", std::ranges::count_if(nodes, has_note), ". For '",
               (*first)->label(), "', ", (*first)->weights_note, "."));
  }
  return sentences.empty() ? "" : join(sentences, " ") + " `catlass-ep explain` lists every node.";
}

}  // namespace catlass::ep
