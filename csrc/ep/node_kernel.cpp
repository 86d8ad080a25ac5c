#include "ep/node_kernel.h"

#include "backends/check.h"
#include "ep/read.h"
#include "platform/thread_pool.h"

namespace catlass::ep {

// One run of the node, on onnxruntime's tensors.
class NodeKernel::OrtCall final : public Call {
 public:
  OrtCall(const NodeKernel& kernel, OrtKernelContext* context, Rehearsal* rehearsal)
      : api_(kernel.api_), kernel_(kernel), context_(context), rehearsal_(rehearsal) {}

  Tensor input(size_t index) const override {
    if (index >= kernel_.sources.size()) return {};
    const InputSource& source = kernel_.sources[index];
    if (source.index == SIZE_MAX) return source.constant;
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context_, source.index, &value));
    return read_tensor(api_, value);
  }

  void* output(size_t index, const Shape& shape) const override {
    OrtValue* value = nullptr;
    void* data = nullptr;
    const size_t place = index < kernel_.output_places.size() ? kernel_.output_places[index] : index;
    check(api_, api_.KernelContext_GetOutput(context_, place, shape.begin(), shape.rank(), &value));
    if (!value) fail("output ", index, " is missing");
    check(api_, api_.GetTensorMutableData(value, &data));
    return data;
  }

  void report(Cost cost) const override { kernel_.record_->add(cost); }

  int threads() const override { return kernel_.threads_; }
  Rehearsal* rehearsal() const override { return rehearsal_; }

  void run(const ParallelStep& step) const override {
    kernel_.record_->lanes.store(step.lanes, std::memory_order_relaxed);
    if (kernel_.own_pool_) return run_on_own_threads(step);
    check(api_, api_.KernelContext_ParallelFor(context_, step.task, step.lanes, 0, step.state));
  }

 private:
  const OrtApi& api_;
  const NodeKernel& kernel_;
  OrtKernelContext* context_;
  Rehearsal* rehearsal_;
};

std::string label(std::string_view op_type, std::string_view name) {
  return concat(op_type, " '", name, "'");
}

NodeKernel::NodeKernel(const OrtApi& api, const OpDef& op, Node node, const Options& options,
                       std::shared_ptr<SessionRecord> session)
    : OrtKernelImpl{},
      api_(api),
      op_(op),
      node_(op.infer ? node : Node{}),
      types_checked_(!op.infer),
      threads_(options.threads),
      own_pool_(options.own_pool),
      keeps_rows_(options.check),
      weighs_(options.weighs),
      slow_threads_(options.slow_threads),
      session_(std::move(session)),
      runnable_(std::make_shared<Runnable>(node)) {
  ort_version_supported = kApiVersion;
  Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
    return static_cast<NodeKernel*>(self)->run(context);
  };
  Release = [](OrtKernelImpl* self) noexcept { delete static_cast<NodeKernel*>(self); };
  PrePackWeight = [](OrtKernelImpl* self, const OrtValue*, int index, OrtAllocator*,
                     OrtSharedPrePackedWeightCache*, bool* packed) noexcept {
    return static_cast<NodeKernel*>(self)->prepack(index, packed);
  };

  runnable_->threads = threads_;
  runnable_->label = label(op.type, node.name);
  for (size_t index = 0; index < node.inputs.size(); ++index)
    sources.push_back({node.inputs[index] ? index : SIZE_MAX, {}});
  const Backend& backend = backend_of(options);
  record_ = &session_->node(node.name, op.type, node.outputs.at(0));
  node.precision = record_->allowed_precision();
  Plan plan = backend.plan(op, node, options);
  backend.prepare(plan, op, node, options);
  if (options.check && session_->is_first(plan.signature)) add_check(plan, op, node, options, record_->error);
  runnable_->adapter = std::move(plan.adapter);
  runnable_->record = record_;
  record_->kernel = plan.kernel;
  record_->note = plan.note;
  record_->signature = plan.signature;
  record_->reason.clear();
  record_->isa = plan.isa;
  record_->compute = plan.compute ? plan.compute : runnable_->adapter->compute();
  record_->weights = runnable_->adapter->precision();
}

void NodeKernel::offer_to_plans() const {
  if (!own_pool_) return;
  for (const std::string& output : runnable_->outputs) session_->set_producer(output, runnable_);
}

OrtStatus* NodeKernel::prepack(int index, bool* packed) noexcept {
  return guard(api_, runnable_->label, [&] { *packed = runnable_->prepack(index); });
}

// Where our shape rule had no say, onnxruntime guesses an output's type, and a narrower one would be overrun.
// Only a run is sure to know the ranks that the rule needs.
void NodeKernel::check_output_types(const Call& call) const {
  Node seen = node_;
  for (size_t index = 0; index < seen.inputs.size(); ++index) {
    StaticInput& input = seen.inputs[index];
    if (!input || input.constant) continue;
    input.shape = call.input(index).shape;
    input.has_shape = true;
  }
  if (op_.check_output_types(seen)) types_checked_ = true;
}

OrtStatus* NodeKernel::run(OrtKernelContext* context) const noexcept {
  return guard(api_, runnable_->label, [&] {
    Rehearsal rehearsal = {slow_threads_};
    const OrtCall call(*this, context, weighs_ ? &rehearsal : nullptr);
    if (!types_checked_) check_output_types(call);
    runnable_->run(call);
    if (weighs_) record_->lanes = rehearsal.lanes, record_->evenness = rehearsal.evenness;
    if (keeps_rows_) record_->rows = call.input(0).shape.rows();
  });
}

}  // namespace catlass::ep
