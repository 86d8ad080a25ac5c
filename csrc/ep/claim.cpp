#include "ep/claim.h"

#include <set>

#include "backends/backend.h"
#include "ep/patterns/integers.h"
#include "ep/patterns/layers.h"
#include "ep/precisions.h"
#include "registry/user_kernels.h"

namespace catlass::ep {
namespace {

bool has_any(const std::string& op_type, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words,
                             [&](const char* word) { return op_type.find(word) != std::string::npos; });
}

bool is_matmul_or_attention(const std::string& op_type) {
  return op_type != "GemmaRotaryEmbedding" && has_any(op_type, {"MatMul", "Gemm", "Attention", "MoE"});
}

bool packs_weights(const OpDef& op) {
  return !op.is_ours() &&
         (op.type == std::string_view("Conv") || has_any(op.type, {"MatMul", "Gemm", "MoE", "Quantized"}));
}

// onnxruntime merges such a node with the Cast and Mul behind it, even if the node is another provider's.
bool may_be_taken_away(const GraphNode& node) {
  const auto is_cast = [](const GraphNode& user) { return user.is("Cast"); };
  return node.is("MatMulInteger") && std::ranges::any_of(node.output().users(), is_cast);
}

// onnxruntime gives a fused group no place to write such an output.
bool is_unread(const GraphValue& output) {
  return output.handle && !output.is_graph_output() && output.users().empty();
}

// For each fused group onnxruntime walks the whole graph, at about a microsecond a node. To keep a session's
// start linear in time, fusing gets a budget: the time to load the weights, plus a fixed time. Real models
// stay within it.
constexpr int64_t kWeightsForNode = 16;
constexpr int64_t kSpareNodeVisits = 100'000;

// With a smaller weight that stays as it is stored, fusing gains less than a fused group costs.
constexpr int64_t kFewestFusedWeights = 128 * 128;

int64_t affordable_visits(const std::vector<GraphNode>& nodes) {
  int64_t visits = kSpareNodeVisits;
  for (const GraphNode& node : nodes) {
    for (const GraphValue& input : node.inputs()) {
      const StaticInput declared = input.is_constant() ? input.declared() : StaticInput{};
      visits += std::max<int64_t>(declared.shape.count(), 0) / kWeightsForNode;
    }
  }
  return visits;
}

class Claimer {
 public:
  Claimer(const OrtApi& api, OrtEpGraphSupportInfo* support, const Options& options, SessionRecord& session,
          Claims& claims, const std::vector<GraphNode>& nodes)
      : api_(api),
        ep_api_(*api.GetEpApi()),
        support_(support),
        options_(options),
        backend_(backend_of(options)),
        session_(session),
        claims_(claims),
        nodes_(nodes) {}

  void leave(const GraphNode& node) {
    assigned_.insert(node.handle);
    session_.mark_present(node.name(), node.output().name());
  }

  bool has_taken(const GraphNode& node) const { return taken_.contains(node.handle); }

  void note_rule(const GraphNode& node) {
    NodeRecord& record = record_of(node, session_);
    const Rule rule = options_.rule_for(record.op_type, record.name);
    record.rule = rule.key;
    record.asked = rule.kernel;
    note_precision(node, options_, record);
  }

  void consider_layer(const GraphNode& node) {
    if (!options_.fuses || &backend_ != &cpu_backend() || taken_.contains(node.handle)) return;
    try {
      const NodeRecord& record = record_of(node, session_);
      if (!has_float_weight(node) || !is_worth_a_layer(node, record)) return;
      const auto is_free = [&](const GraphNode& member) { return may_join(member, record); };
      if (const std::optional<Group> layer = match_layer(node, is_free, shapes_))
        take(layer, record_of(layer->main, session_));
    } catch (const std::exception&) {
      // Each node is then considered by itself, and reports what is wrong with it.
      shapes_ = {};
    }
  }

  void consider_spelled(const GraphNode& node) {
    NodeRecord& record = record_of(node, session_);
    const Offer* offer = backend_.find(node.domain(), node.op_type());
    if (!options_.fuses || !offer || !offer->op->only_fused || taken_.contains(node.handle)) return;
    try {
      take(match_spelled(node, shapes_), record);
    } catch (const std::exception& error) {
      // The nodes are valid by themselves, so the CPU provider can run them.
      record.reason = error.what();
      shapes_ = {};
    }
  }

  void consider(const GraphNode& node) {
    if (taken_.contains(node.handle)) return;
    NodeRecord& record = record_of(node, session_);
    const Offer* offer = backend_.find(node.domain(), node.op_type());
    const OpDef* op = offer ? offer->op : find_op(node.domain(), node.op_type());
    try {
      if (!offer) decline("there is no kernel for this op");
      if (op->only_fused) decline("it is no part of a pattern that is fused");
      const OrtKernelDef* def = nullptr;
      check(api_, ep_api_.EpGraphSupportInfo_LookUpKernel(support_, node.handle, &def));
      if (!def) decline("there is no kernel for this version of the op");
      if (options_.fuses && (take_product(node, record) || take_chain(node))) return;
      const Group alone = {op, node, {}, node.inputs()};
      // onnxruntime's later optimizations leave a fused group alone.
      if (options_.fuses && !record.asked.empty() && may_be_taken_away(node) && take(alone, record)) return;
      Node seen = alone.read();
      seen.precision = record.allowed_precision();
      for (size_t index = 0; index < alone.inputs.size(); ++index) {
        // Within If and Loop, only a fused group gets the outer graph's constants as constants.
        if (!alone.inputs[index].is_outer_constant()) continue;
        if (packs_weights(*op) && options_.fuses && take(alone, record)) return;
        if (packs_weights(*op)) decline("it uses a constant of an outer graph, and is not fused");
        seen.inputs[index] = alone.inputs[index].declared();
      }
      backend_.plan(*op, seen, options_);
      check(api_, ep_api_.EpGraphSupportInfo_AddSingleNode(support_, node.handle));
      taken_.insert(node.handle);
    } catch (const Declined& reason) {
      if (record.reason.empty()) record.reason = reason.what();
      record.refusal = refusal_of(op, record);
    } catch (const InvalidArgument& error) {
      record.refusal = error.what();
    } catch (const std::bad_alloc&) {
      // onnxruntime would only log an error, and move the whole graph to the CPU provider.
      record.refusal = "out of memory";
    } catch (const std::runtime_error& error) {
      // Such as a data file that cannot be read, which onnxruntime goes on to report itself.
      record.reason = error.what();
    }
    if (!record.refusal.empty()) fuse({node});
  }

 private:
  // Why a node that was declined fails the session, or nothing if it may go to the CPU provider.
  std::string refusal_of(const OpDef* op, const NodeRecord& record) const {
    if (op && op->is_ours()) return record.reason;
    if (options_.node_rules.contains(record.name) && record.asked != kCpuProvider)
      return concat("a rule asks for the kernel '", record.asked, "', but ", record.reason);
    if (!options_.strict || !is_matmul_or_attention(record.op_type)) return "";
    return concat("strict is set, and this node would be left to another provider: ", record.reason);
  }

  bool take_product(const GraphNode& node, NodeRecord& record) {
    const auto is_free = [&](const GraphNode& member) { return may_join(member, record); };
    return take(match_integer_product(node, is_free), record) || take(match_product(node), record);
  }

  // A chain is not fused if a rule chooses a kernel for one of its nodes.
  bool take_chain(const GraphNode& node) {
    const std::optional<Group> chain = match_chain(node, options_);
    const auto is_chosen = [&](const GraphNode& member) {
      return !record_of(member, session_).asked.empty();
    };
    return chain && !is_chosen(chain->main) && std::ranges::none_of(chain->others, is_chosen) &&
           take(chain, record_of(chain->main, session_));
  }

  bool asks_for_user_kernel(const NodeRecord& record) const {
    return find_user_kernel(record.op_type, record.asked) ||
           options_.library_kernel(record.op_type, record.asked);
  }

  // Whether a rule keeps a node out of a group whose main node gets `group_kernel`. A rule for many nodes
  // does so only if its kernel could run this one.
  bool is_ruled_out(const GraphNode& member, const std::string& group_kernel) const {
    const NodeRecord& record = record_of(member, session_);
    if (record.asked == kCpuProvider) return true;
    if (record.asked.empty() || record.asked == group_kernel) return false;
    if (options_.node_rules.contains(record.name)) return true;
    const Offer* offer = backend_.find(member.domain(), member.op_type());
    if (!offer || offer->op->only_fused) return false;
    try {
      return backend_.plan(*offer->op, Group{offer->op, member, {}, member.inputs()}.read(), options_)
                 .kernel == record.asked;
    } catch (const Declined&) {
      return false;
    } catch (const InvalidArgument&) {
      return true;  // By itself, the node reports this under its own name.
    }
  }

  // Whether a node is free to become part of the group of `main`.
  bool may_join(const GraphNode& member, const NodeRecord& main) const {
    if (taken_.contains(member.handle) || assigned_.contains(member.handle)) return false;
    const NodeRecord& record = record_of(member, session_);
    // A group's products all run on one kernel.
    if (member.is("MatMulInteger")) return record.asked == main.asked;
    if (!has_float_weight(member)) return !is_ruled_out(member, main.asked);
    return record.asked == main.asked && record.allowed_precision() == main.allowed_precision() &&
           !is_tuned_alone(member);
  }

  // Whether the tuning file has a line for the node as it is without a group.
  bool is_tuned_alone(const GraphNode& node) const {
    if (options_.tuning.empty()) return false;
    const OpDef* op = find_op(node.domain(), node.op_type());
    try {
      return options_.tuning.contains(
          backend_.plan(*op, Group{op, node, {}, node.inputs()}.read(), options_).signature);
    } catch (const Declined&) {
      return false;
    }
  }

  bool is_worth_a_layer(const GraphNode& node, const NodeRecord& record) const {
    if (record.allowed_precision() != Precision::kStored) return true;
    // Our own pool serves step plans, which cannot run a fused group.
    return !options_.own_pool && node.input(1).declared().shape.count() >= kFewestFusedWeights;
  }

  bool take(const std::optional<Group>& group, NodeRecord& record) {
    // A user's kernel expects the node's own inputs.
    if (!group || (!group->others.empty() && asks_for_user_kernel(record))) return false;
    for (const GraphNode& other : group->others) {
      if (!may_join(other, record)) return false;
    }
    if (std::ranges::any_of(group->outputs.empty() ? group->main.outputs() : group->outputs, is_unread)) {
      record.reason = "nothing reads a result of its group";
      return false;
    }
    Claim claim = {group->op, {}, {}};
    try {
      Node node = group->read();
      node.precision = record.allowed_precision();
      backend_.plan(*group->op, node, options_);
      claim.attributes = node.attributes;
    } catch (const Declined& reason) {
      record.reason = reason.what();
      return false;
    }
    if (!spare_visits_) spare_visits_ = affordable_visits(nodes_);
    if (record.asked.empty() && (*spare_visits_ -= std::ssize(nodes_)) < 0) {
      record.reason = "the weights are too small for more fusing to pay in so large a graph";
      return false;
    }
    for (const GraphValue& input : group->inputs) claim.inputs.push_back(input.name());
    for (const GraphValue& output : group->outputs) claim.outputs.push_back(output.name());
    claims_[record.output] = claim;
    std::vector<GraphNode> members = group->others;
    for (const GraphNode& other : members) {
      NodeRecord& taken = record_of(other, session_);
      taken.fused_into = record.label();
      taken.reason.clear();
      if (has_float_weight(other)) taken.weights = taken.allowed_precision();
      // A node of an earlier graph, such as the other branch of an If, may have had this output's name.
      claims_.erase(taken.output);
    }
    members.push_back(group->main);
    fuse(members);
    return true;
  }

  void fuse(const std::vector<GraphNode>& nodes) {
    std::vector<const OrtNode*> handles;
    for (const GraphNode& node : nodes) handles.push_back(node.handle);
    taken_.insert(handles.begin(), handles.end());
    const OrtNodeFusionOptions fusion = {kApiVersion, /*drop_constant_initializers=*/true};
    check(api_, ep_api_.EpGraphSupportInfo_AddNodesToFuse(support_, handles.data(), handles.size(), &fusion));
  }

  const OrtApi& api_;
  const OrtEpApi& ep_api_;
  OrtEpGraphSupportInfo* support_;
  const Options& options_;
  const Backend& backend_;
  SessionRecord& session_;
  Claims& claims_;
  const std::vector<GraphNode>& nodes_;
  std::set<const OrtNode*> taken_, assigned_;
  SymbolicShapes shapes_;
  std::optional<int64_t> spare_visits_;
};

}  // namespace

NodeRecord& record_of(const GraphNode& node, SessionRecord& session) {
  return session.node(node.name(), node.op_type(), node.output().name());
}

void claim_nodes(const OrtApi& api, const OrtGraph* graph, OrtEpGraphSupportInfo* support,
                 const Options& options, SessionRecord& session, Claims& claims, Glue& glue) {
  std::vector<GraphNode> nodes = GraphNode::all(api, graph);
  // onnxruntime asks again after inlining functions, and shows the nodes that are ours already.
  std::vector<GraphNode> open, assigned;
  for (const GraphNode& node : nodes) {
    const char* provider = nullptr;
    check(api, api.Node_GetEpName(node.handle, &provider));
    (provider && *provider ? assigned : open).push_back(node);
  }
  Claimer claimer(api, support, options, session, claims, nodes);
  for (const GraphNode& node : assigned) claimer.leave(node);
  for (const GraphNode& node : open) claimer.note_rule(node);
  // These patterns come first, since their nodes lie on both sides of the node that starts the match.
  for (const GraphNode& node : open) claimer.consider_layer(node);
  // Attention may take in a rotary embedding, which would otherwise become a group of its own.
  for (const bool is_attention : {true, false}) {
    for (const GraphNode& node : open) {
      if (node.is("Softmax") == is_attention) claimer.consider_spelled(node);
    }
  }
  // A DynamicQuantizeLinear runs by itself only if no product's group has taken it.
  std::ranges::stable_partition(open,
                                [](const GraphNode& node) { return !node.is("DynamicQuantizeLinear"); });
  for (const GraphNode& node : open) claimer.consider(node);
  // The main graph comes after all its subgraphs.
  const OrtNode* parent = nullptr;
  check(api, api.Graph_GetParentNode(graph, &parent));
  if (parent) return;
  session.end_round();
  if (!options.own_pool) return;
  for (const GraphNode& node : open) glue.offer(node, claimer.has_taken(node), options, session);
}

}  // namespace catlass::ep
