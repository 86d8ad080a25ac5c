#include "ep/provider.h"

#include "ep/graph_node.h"
#include "ep/node_kernel.h"
#include "ep/read.h"
#include "registry/suggest.h"

namespace catlass::ep {
namespace {

Options session_options_of(const OrtApi& api, const OrtSessionOptions* session_options) {
  OrtKeyValuePairs* config = nullptr;
  check(api, api.GetSessionOptionsConfigEntries(session_options, &config));
  const Owned<OrtKeyValuePairs> owned(config, api.ReleaseKeyValuePairs);
  return parse_options(read_options(api, config));
}

// onnxruntime lets any attribute through on a custom op, so a mistyped one would be ignored in silence.
std::string unknown_attribute(const OpDef& op, const GraphNode& node) {
  std::vector<std::string> known;
  for (const AttributeDef& def : op.attributes) known.emplace_back(def.name);
  for (const std::string& name : node.attribute_names()) {
    if (std::find(known.begin(), known.end(), name) != known.end()) continue;
    return concat("unknown attribute '", name, "'; ", suggest(name, known));
  }
  return "";
}

}  // namespace

Provider::Provider(const OrtApi& api, const OrtSessionOptions* session_options)
    : OrtEp{},
      api_(api),
      ep_api_(*api.GetEpApi()),
      options_(session_options_of(api, session_options)),
      record_(SessionRecord::current()),
      registry_(nullptr, ep_api_.ReleaseKernelRegistry) {
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    const Provider& provider = *static_cast<Provider*>(self);
    return guard(provider.api_, kProviderName, [&] { provider.claim(graph, support); });
  };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->registry_.get();
    return nullptr;
  };

  OrtKernelRegistry* registry = nullptr;
  check(api, ep_api_.CreateKernelRegistry(&registry));
  registry_.reset(registry);
  for (const OpDef& op : all_ops()) register_kernel(op);
}

void Provider::register_kernel(const OpDef& op) {
  OrtKernelDefBuilder* builder = nullptr;
  check(api_, ep_api_.CreateKernelDefBuilder(&builder));
  const Owned<OrtKernelDefBuilder> owned_builder(builder, ep_api_.ReleaseKernelDefBuilder);
  check(api_, ep_api_.KernelDefBuilder_SetDomain(builder, op.domain));
  check(api_, ep_api_.KernelDefBuilder_SetOperatorType(builder, op.type));
  check(api_, ep_api_.KernelDefBuilder_SetSinceVersion(builder, 1, 1));
  check(api_, ep_api_.KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
  OrtKernelDef* def = nullptr;
  check(api_, ep_api_.KernelDefBuilder_Build(builder, &def));
  const Owned<OrtKernelDef> owned_def(def, ep_api_.ReleaseKernelDef);

  const OrtKernelCreateFunc create = [](void* state, const OrtKernelInfo* info, OrtKernelImpl** kernel) {
    const Provider& provider = static_cast<Registration*>(state)->provider;
    const OpDef& op = static_cast<Registration*>(state)->op;
    return guard(provider.api_, label(op.type, read_node_name(provider.api_, info)), [&] {
      *kernel = new NodeKernel(provider.api_, op, info, provider.options_, provider.record_);
    });
  };
  registrations_.push_back({*this, op});
  check(api_, ep_api_.KernelRegistry_AddKernel(registry_.get(), def, create, &registrations_.back()));
}

void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) const {
  for (const GraphNode& node : GraphNode::all(api_, graph)) {
    NodeRecord& record = record_->node(node.name(), node.op_type(), node.output_names().at(0));
    const OpDef* op = find_op(node.domain(), node.op_type());
    const OrtKernelDef* def = nullptr;
    if (op) check(api_, ep_api_.EpGraphSupportInfo_LookUpKernel(support, node.handle, &def));
    if (!def) {
      record.reason = "there is no kernel for this op";
      continue;
    }
    record.refusal = unknown_attribute(*op, node);
    check(api_, ep_api_.EpGraphSupportInfo_AddSingleNode(support, node.handle));
  }
}

}  // namespace catlass::ep
