#include "ep/node_kernel.h"

#include "ep/read.h"

namespace catlass::ep {
namespace {

class OrtCall final : public Call {
 public:
  OrtCall(const OrtApi& api, OrtKernelContext* context, size_t inputs, int threads)
      : api_(api), context_(context), inputs_(inputs), threads_(threads) {}

  Tensor input(size_t index) const override {
    const OrtValue* value = nullptr;
    if (index < inputs_) check(api_, api_.KernelContext_GetInput(context_, index, &value));
    return read_tensor(api_, value);
  }

  void* output(size_t index, const Shape& shape) const override {
    OrtValue* value = nullptr;
    void* data = nullptr;
    check(api_, api_.KernelContext_GetOutput(context_, index, shape.begin(), shape.rank(), &value));
    if (!value) fail("output ", index, " is missing");
    check(api_, api_.GetTensorMutableData(value, &data));
    return data;
  }

  int threads() const override { return threads_; }

  void run(int lanes, void (*task)(void*, size_t), void* state) const override {
    check(api_, api_.KernelContext_ParallelFor(context_, task, lanes, 0, state));
  }

 private:
  const OrtApi& api_;
  OrtKernelContext* context_;
  size_t inputs_;
  int threads_;
};

}  // namespace

std::string label(std::string_view op_type, std::string_view name) {
  return concat(op_type, " '", name, "'");
}

NodeKernel::NodeKernel(const OrtApi& api, const OpDef& op, const OrtKernelInfo* info, const Options& options,
                       std::shared_ptr<SessionRecord> session)
    : OrtKernelImpl{}, api_(api), threads_(options.threads), session_(std::move(session)) {
  ort_version_supported = kApiVersion;
  Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
    return static_cast<NodeKernel*>(self)->run(context);
  };
  Release = [](OrtKernelImpl* self) noexcept { delete static_cast<NodeKernel*>(self); };
  PrePackWeight = [](OrtKernelImpl* self, const OrtValue*, int index, OrtAllocator*,
                     OrtSharedPrePackedWeightCache*, bool* packed) noexcept {
    return static_cast<NodeKernel*>(self)->prepack(index, packed);
  };

  const Node node = read_node(api, op, info);
  label_ = label(op.type, node.name);
  inputs_ = node.inputs.size();
  record_ = &session_->node(node.name, op.type, node.outputs.at(0));
  if (!record_->refusal.empty()) fail(record_->refusal);
  op.check_inputs(node);
  const std::string asked = options.rule_for(op.type, node.name);
  const KernelChoice choice = {asked.empty() ? op.kernels().front().name : asked, options};
  adapter_ = op.create(node, choice);
  record_->kernel = choice.name;
  record_->reason.clear();
  record_->isa = options.isa;
  record_->compute = adapter_->compute();
}

OrtStatus* NodeKernel::prepack(int index, bool* packed) noexcept {
  return guard(api_, label_, [&] {
    *packed = adapter_->prepack(index);
    record_->packed_bytes = adapter_->packed_bytes();
  });
}

OrtStatus* NodeKernel::run(OrtKernelContext* context) const noexcept {
  return guard(api_, label_, [&] {
    adapter_->run(OrtCall(api_, context, inputs_, threads_));
    record_->runs.fetch_add(1, std::memory_order_relaxed);
  });
}

}  // namespace catlass::ep
