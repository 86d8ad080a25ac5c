// A grouped MxMatmul with the ops that read its result.
#include "ep/patterns/match.h"
#include "nodes/library/mx_matmul.h"

namespace catlass::ep {
namespace {

MaybeNode feeds_only(const MaybeNode& node, std::string_view op_type) {
  const MaybeNode user = node ? node->output().only_user() : std::nullopt;
  const bool fits = user && user->domain() == kDomain && user->op_type() == op_type;
  if (!fits || std::ranges::count(user->inputs(), node->output()) != 1) return {};
  return user->input(0) == node->output() ? user : std::nullopt;
}

bool is_used(const GraphValue& value) {
  return value.handle && (value.is_graph_output() || !value.users().empty());
}

// It throws what claiming the node by itself would.
Attributes checked_attributes(const GraphNode& member, const Options& options) {
  const OpDef* op = find_op(kDomain, member.op_type());
  const Node node = Group{op, member, {}, member.inputs()}.read();
  op->check_inputs(node);
  op->adapter.create(node, {op->adapter.kernels().front().name, options});
  if (!op->check_output_types(node)) decline("its types are not known");
  return node.attributes;
}

bool is_default(const Attributes& attributes) {
  return std::get<std::string>(attributes.at("variant")) == "auto";
}

std::optional<Group> with_gate(const GraphNode& gate, const GraphNode& quantizer, Group group,
                               const Options& options) {
  const Attributes attributes = checked_attributes(quantizer, options);
  const std::vector<GraphValue> outputs = quantizer.outputs();
  const bool gives_both = outputs.size() > 1 && is_used(outputs[0]) && is_used(outputs[1]);
  if (std::get<int64_t>(attributes.at("levels")) != 1 || !gives_both ||
      (outputs.size() > 2 && is_used(outputs[2])))
    return {};
  group.attributes->erase("variant");
  group.attributes->insert(attributes.begin(), attributes.end());
  (*group.attributes)["out_dtype"] = checked_attributes(gate, options).at("out_dtype");
  Group chain = {&gated_mx_matmul_op(), quantizer, {group.main, gate}, group.inputs, group.attributes};
  chain.outputs = {outputs[0], outputs[1]};
  return chain;
}

std::optional<Group> with_routing(const GraphNode& router, Group group, const Options& options) {
  const Attributes attributes = checked_attributes(router, options);
  const GraphValue list = router.input(4);
  const bool has_same_groups = list == group.inputs[MxProduct::kGroupList] &&
                               attributes.at("group_list_type") == group.attributes->at("group_list_type");
  if (!is_default(attributes) || (list.handle && !has_same_groups)) return {};
  group.attributes->insert(attributes.begin(), attributes.end());
  for (size_t index = 1; index <= 4; ++index) group.inputs.push_back(router.input(index));
  return Group{&routed_mx_matmul_op(), router, {group.main}, group.inputs, group.attributes};
}

}  // namespace

std::optional<Group> match_chain(const GraphNode& node, const Options& options) try {
  if (node.domain() != kDomain || node.op_type() != "MxMatmul" || !node.input(MxProduct::kGroupList).handle ||
      node.output().declared().dtype != DType::kFloat32)
    return {};
  const MaybeNode gate = feeds_only(node, "SwiGlu"), quantizer = feeds_only(gate, "MxQuant");
  const MaybeNode router = feeds_only(node, "FinalizeRouting");
  if (!quantizer && !router) return {};
  Group product = {nullptr, node, {}, {}, checked_attributes(node, options)};
  for (size_t index = 0; index < MxProduct::kInputs; ++index) product.inputs.push_back(node.input(index));
  if (!is_default(*product.attributes)) return {};
  return router ? with_routing(*router, product, options) : with_gate(*gate, *quantizer, product, options);
} catch (const std::runtime_error&) {
  // The faulty node reports this itself, under its own name.
  return {};
}

}  // namespace catlass::ep
