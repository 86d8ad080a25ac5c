#include "python/direct_call.h"

#include "backends/backend.h"
#include "platform/thread_pool.h"

namespace catlass {
namespace {

class DirectCall final : public Call {
 public:
  DirectCall(const CatlassOpCall& request, const Node& node, int threads)
      : request_(request), node_(node), threads_(threads) {}

  Tensor input(size_t index) const override { return node_.input(index); }
  int threads() const override { return threads_; }
  void run(const ParallelStep& step) const override { run_on_own_threads(step); }
  void* output(size_t index, const Shape& shape) const override {
    void* data = request_.allocate(index, shape);
    if (!data) fail("there is no memory for output ", index, " of shape ", shape);
    return data;
  }

 private:
  const CatlassOpCall& request_;
  const Node& node_;
  int threads_;
};

Node node_of(const OpDef& op, const CatlassOpCall& request) {
  Node node;
  for (const CatlassTensor& input : request.inputs)
    node.inputs.push_back({{static_cast<DType>(input.dtype), Shape(input.sizes), input.data}, true, false});
  for (size_t index = 0; index < request.output_types.size(); ++index) {
    node.outputs.push_back(op.outputs[index].name);
    node.output_types.push_back(static_cast<DType>(request.output_types[index]));
  }
  for (size_t index = 0; index < op.attributes.size(); ++index) {
    const auto& [integers, real, text] = request.attributes[index];
    const AttributeValue forms[] = {integers.empty() ? 0 : integers[0], real, text, integers};
    node.attributes[op.attributes[index].name] = forms[op.attributes[index].fallback.index()];
  }
  return node;
}

// The caller sized the outputs' elements, so a disagreement would write past them.
void check_output_types(const OpDef& op, const Node& node) {
  const std::vector<OutputRule> rules = op.infer(node);
  for (size_t index = 0; index < rules.size(); ++index) {
    if (node.has_output(index) && rules[index].dtype != node.output_types[index])
      fail("output ", index, " is ", node.output_types[index], ", but must be ", rules[index].dtype);
  }
}

}  // namespace

void run_directly(const CatlassOpCall& request, const Options& options) {
  const OpDef* op = find_op(kDomain, request.type);
  if (!op || op->attributes.size() != request.attributes.size() ||
      op->outputs.size() < request.output_types.size())
    fail("the library has no op with this name and schema");
  if (&backend_of(options) != &cpu_backend())
    fail("backend=", options.backend, " is for sessions, and a direct call runs on the CPU");
  const Node node = node_of(*op, request);
  const Plan plan = cpu_backend().plan(*op, node, options);
  check_output_types(*op, node);
  plan.adapter->run(DirectCall(request, node, options.threads));
}

}  // namespace catlass
