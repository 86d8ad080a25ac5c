#include "ep/fused_kernel.h"

#include "ep/claim.h"
#include "ep/node_kernel.h"
#include "ep/read.h"

namespace catlass::ep {
namespace {

class FusedKernel final : public OrtNodeComputeInfo {
 public:
  FusedKernel(const Group& group, const GraphNode& fused, const Options& options,
              std::shared_ptr<SessionRecord> session)
      : OrtNodeComputeInfo{} {
    ort_version_supported = kApiVersion;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return static_cast<FusedKernel*>(self)->kernel_->run(context);
    };

    // onnxruntime drops the constants after this call, so each is copied, and kept unless it gets packed.
    Node node = group.read();
    constants_.resize(node.inputs.size());
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      StaticInput& input = node.inputs[index];
      if (!input.constant) continue;
      input = copy_of(input);
      constants_[index] = std::move(input.storage);
    }
    kernel_ = std::make_unique<NodeKernel>(*fused.api, *group.op, node, options, std::move(session));
    const std::vector<GraphValue> given = fused.outputs();
    const std::vector<GraphValue> outputs = group.outputs.empty() ? group.main.outputs() : group.outputs;
    for (const GraphValue& output : given.size() > 1 ? outputs : std::vector<GraphValue>())
      kernel_->output_places.push_back(std::ranges::find(given, output) - given.begin());
    const std::vector<GraphValue> passed = fused.inputs();
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (node.inputs[index].constant) {
        bool packed = false;
        check(*fused.api, kernel_->prepack(static_cast<int>(index), &packed));
        if (packed) constants_[index].reset();
        kernel_->sources[index] = {SIZE_MAX, packed ? Tensor{} : node.inputs[index]};
      } else if (node.inputs[index]) {
        kernel_->sources[index].index = std::ranges::find(passed, group.inputs[index]) - passed.begin();
      }
    }
  }

 private:
  std::vector<std::shared_ptr<const void>> constants_;
  std::unique_ptr<NodeKernel> kernel_;
};

}  // namespace

OrtStatus* compile_group(const OrtApi& api, const OrtGraph* graph, const OrtNode* fused,
                         const Options& options, std::shared_ptr<SessionRecord> session, const Claims& claims,
                         OrtNodeComputeInfo*& kernel) noexcept {
  std::string where;
  return guard(api, where, [&] {
    const std::vector<GraphNode> nodes = GraphNode::all(api, graph);
    std::map<std::string, GraphValue> values;
    for (const GraphNode& node : nodes) {
      for (const GraphValue& input : node.inputs()) values.emplace(input.name(), input);
      for (const GraphValue& output : node.outputs()) values.emplace(output.name(), output);
    }
    const auto value_named = [&](const std::string& name) {
      return name.empty() ? GraphValue{&api, nullptr} : values.at(name);
    };
    for (const GraphNode& node : nodes) {
      const NodeRecord& record = record_of(node, *session);
      where = label(record.op_type, record.name);
      if (!record.refusal.empty()) fail(record.refusal);
      if (!claims.contains(record.output)) continue;
      const Claim& claim = claims.at(record.output);
      Group group = {claim.op, node, {}, {}, claim.attributes};
      for (const std::string& name : claim.inputs) group.inputs.push_back(value_named(name));
      for (const std::string& name : claim.outputs) group.outputs.push_back(value_named(name));
      kernel = new FusedKernel(group, {&api, fused}, options, session);
      return;
    }
    fail("onnxruntime asks to compile a group that was not claimed");
  });
}

void release_group(OrtNodeComputeInfo* kernel) noexcept { delete static_cast<FusedKernel*>(kernel); }

}  // namespace catlass::ep
