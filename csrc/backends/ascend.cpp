// Ascend takes the nodes that the CPU would, and hands them to torch_npu through the Python package.
#include "backends/cpu.h"
#include "backends/user_adapter.h"

namespace catlass {
namespace {

class DeviceAdapter final : public UserAdapter {
 public:
  DeviceAdapter(const OpDef& op, const Node& node, DeviceKernel kernel)
      : UserAdapter(op, node, std::move(kernel.run), kernel.taken), compute_(std::move(kernel.compute)) {}

  const char* compute() const override { return compute_.c_str(); }

 private:
  std::string compute_;
};

struct Ascend final : CpuBackend {
  Ascend() : CpuBackend("ascend") {}

  // torch_npu takes nodes as the model stores them.
  void adjust(const OptionMap&, Options& options) const override { options.fuses = false; }
  void open() const override { ascend_builder(); }

  // A node stays on the CPU if a rule names its kernel, or if the builder leaves it there.
  void prepare(Plan& plan, const OpDef& op, const Node& node, const Options& options) const override {
    if (!options.rule_for(op.type, node.name).kernel.empty()) return;
    const std::string attributes = attributes_json(op, node);
    UserCall constants = {attributes, {}, node.output_types, nullptr};
    for (const StaticInput& input : node.inputs)
      constants.inputs.push_back(input.constant ? Tensor(input) : Tensor{input.dtype, {}, nullptr});
    DeviceKernel kernel = ascend_builder()(concat(op.domain, *op.domain ? "." : "", op.type), constants);
    if (!kernel.run) return;
    plan.kernel = name;
    plan.isa = kernel.device;
    plan.adapter = std::make_unique<DeviceAdapter>(op, node, std::move(kernel));
  }
};

}  // namespace

const Backend& ascend_backend() {
  static const auto& backend = *new Ascend;
  return backend;
}

}  // namespace catlass
