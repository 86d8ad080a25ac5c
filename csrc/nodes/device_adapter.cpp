#include "nodes/device_adapter.h"

#include "nodes/user_adapter.h"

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

}  // namespace

std::string move_to_device(Plan& plan, const OpDef& op, const Node& node, const Options& options) {
  if (!options.ascend || !options.rule_for(op.type, node.name).empty()) return "";
  const std::string attributes = attributes_json(op, node);
  UserCall constants = {attributes, {}, node.output_types, nullptr};
  for (const StaticInput& input : node.inputs)
    constants.inputs.push_back(input.constant ? Tensor(input) : Tensor{input.dtype, {}, nullptr});
  DeviceKernel kernel = ascend_backend()(concat(op.domain, *op.domain ? "." : "", op.type), constants);
  if (!kernel.run) return "";
  const std::string device = kernel.device;
  plan.kernel = "ascend";
  plan.adapter = std::make_unique<DeviceAdapter>(op, node, std::move(kernel));
  return device;
}

}  // namespace catlass
