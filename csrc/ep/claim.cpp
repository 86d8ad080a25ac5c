#include "ep/claim.h"

#include <set>

#include "backends/backend.h"
#include "ep/patterns.h"
#include "registry/user_kernels.h"

namespace catlass::ep {
namespace {

bool is_matmul_or_attention(const std::string& op_type) {
  if (op_type == "GemmaRotaryEmbedding") return false;
  const auto words = {"MatMul", "Gemm", "Attention", "MoE"};
  return std::any_of(words.begin(), words.end(),
                     [&](const char* word) { return op_type.find(word) != std::string::npos; });
}

// For each fused group onnxruntime walks the whole graph, which takes about a microsecond for each node. So
// that a session starts in linear time, a group must have a weight that takes about as long to load, or else
// draw on a fixed budget. The matrices of real models are large enough.
constexpr int64_t kWeightsForNode = 32;
constexpr int64_t kSpareNodeVisits = 100'000;

class Claimer {
 public:
  Claimer(const OrtApi& api, OrtEpGraphSupportInfo* support, const Options& options, SessionRecord& session,
          int64_t node_count)
      : api_(api),
        ep_api_(*api.GetEpApi()),
        support_(support),
        options_(options),
        backend_(backend_of(options)),
        session_(session),
        node_count_(node_count) {}

  void consider(const GraphNode& node) {
    if (taken_.contains(node.handle)) return;
    NodeRecord& record = record_of(node, session_);
    const Offer* offer = backend_.find(node.domain(), node.op_type());
    const OpDef* op = offer ? offer->op : find_op(node.domain(), node.op_type());
    try {
      if (!offer) decline("there is no kernel for this op", backend_.provider ? " on the device" : "");
      if (offer->only_moves && !is_from_device(node.input(0))) decline("its input is on the CPU");
      const OrtKernelDef* def = nullptr;
      check(api_, ep_api_.EpGraphSupportInfo_LookUpKernel(support_, node.handle, &def));
      if (!def) decline("there is no kernel for this version of the op");
      if (options_.fuses && take_pattern(node, record)) return;
      backend_.plan(*op, Group{op, node, {}, node.inputs()}.read(), options_);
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
    const std::string asked = options_.rule_for(record.op_type, record.name);
    const std::string unmet = concat("a rule asks for the kernel '", asked, "', but ", record.reason);
    const std::string strict =
        concat("strict is set, and this node would be left to another provider: ", record.reason);
    if (backend_.provider && is_device_kernel(asked)) return unmet;
    if (op && op->is_ours()) {
      // What a device leaves, our CPU kernels run as a custom op.
      return !backend_.provider ? record.reason : options_.strict && asked.empty() ? strict : "";
    }
    if (options_.node_rules.contains(record.name) && asked != kCpuProvider) return unmet;
    return options_.strict && is_matmul_or_attention(record.op_type) ? strict : "";
  }

  bool is_device_kernel(const std::string& name) const {
    return std::ranges::any_of(backend_.offers, [&](const Offer& offer) {
      return std::ranges::count(backend_.kernel_names(offer), name) > 0;
    });
  }

  bool is_from_device(const GraphValue& value) const {
    const std::optional<GraphNode> producer = value.producer();
    return producer && taken_.contains(producer->handle);
  }

  bool take_pattern(const GraphNode& node, NodeRecord& record) {
    const std::optional<Group> group = match_pattern(node);
    // A user's kernel expects the node's own inputs.
    if (!group || find_user_kernel(record.op_type, options_.rule_for(record.op_type, record.name)))
      return false;
    for (const GraphNode& other : group->others) {
      if (taken_.contains(other.handle) || options_.rule_for(other.op_type(), other.name()) == kCpuProvider)
        return false;
    }
    try {
      backend_.plan(*group->op, group->read(), options_);
    } catch (const Declined& reason) {
      record.reason = reason.what();
      return false;
    }
    if (group->inputs[1].read().shape.count() < kWeightsForNode * node_count_) {
      if (spare_visits_ < node_count_) {
        record.reason = "its weight is too small to be worth fusing in so large a graph";
        return false;
      }
      spare_visits_ -= node_count_;
    }
    std::vector<GraphNode> members = group->others;
    for (const GraphNode& other : members) {
      NodeRecord& taken = record_of(other, session_);
      taken.fused_into = record.name.empty() ? record.output : record.name;
      taken.reason.clear();
    }
    members.push_back(node);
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
  std::set<const OrtNode*> taken_;
  const int64_t node_count_;
  int64_t spare_visits_ = kSpareNodeVisits;
};

}  // namespace

NodeRecord& record_of(const GraphNode& node, SessionRecord& session) {
  const std::vector<GraphValue> outputs = node.outputs();
  return session.node(node.name(), node.op_type(), outputs.empty() ? "" : outputs[0].name());
}

void claim_nodes(const OrtApi& api, const OrtGraph* graph, OrtEpGraphSupportInfo* support,
                 const Options& options, SessionRecord& session) {
  const std::vector<GraphNode> nodes = GraphNode::all(api, graph);
  Claimer claimer(api, support, options, session, std::ssize(nodes));
  for (const GraphNode& node : nodes) {
    // onnxruntime asks again after inlining functions, and shows the nodes that are ours already.
    const char* provider = nullptr;
    check(api, api.Node_GetEpName(node.handle, &provider));
    if (!provider || !*provider) claimer.consider(node);
  }
}

}  // namespace catlass::ep
