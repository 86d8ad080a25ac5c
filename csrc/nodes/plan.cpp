#include "nodes/plan.h"

#include "nodes/several.h"
#include "nodes/user_adapter.h"

namespace catlass {
namespace {

// The op, the types of its inputs, the shapes of its constants, and the attributes that are not defaults.
std::string signature_of(const OpDef& op, const Node& node) {
  std::vector<std::string> words = {op.type};
  for (const StaticInput& input : node.inputs) {
    words.push_back(!input           ? "-"
                    : input.constant ? concat(input.dtype, '[', join(input.shape, "x"), ']')
                                     : concat(input.dtype));
  }
  while (words.back() == "-") words.pop_back();
  for (const AttributeDef& def : op.attributes) {
    const AttributeValue& value = node.attributes.at(def.name);
    if (value != def.fallback) words.push_back(concat(def.name, '=', value_json(value)));
  }
  return join(words, " ");
}

// What the node's attribute asks for, if it has one.
std::string default_kernel(const OpDef& op, const Node& node) {
  std::vector<const char*> names;
  for (const KernelName& kernel : op.kernels()) names.push_back(kernel.name);
  return names[node.attributes.contains("variant") ? node.choice("variant", names) : 0];
}

// Runs the kernel that won at the row count nearest to this run's, by ratio.
class Tuned final : public Several {
 public:
  void run(const Call& call) const override {
    const double rows = static_cast<double>(call.input(0).shape.rows());
    size_t index = 0;
    while (index + 1 < timed_rows.size() && rows * rows > timed_rows[index] * timed_rows[index + 1]) ++index;
    adapters[index]->run(call);
  }

  std::vector<double> timed_rows;
};

}  // namespace

Plan make_plan(const OpDef& op, const Node& node, const Options& options) {
  Plan plan = {options.rule_for(op.type, node.name), signature_of(op, node), nullptr};
  if (plan.kernel == kCpuProvider) {
    if (op.is_ours())
      fail("cpu_ep needs this node's function body inlined, which only catlass_ep.create_session does");
    decline("a rule says cpu_ep");
  }
  op.check_inputs(node);
  const std::string variant = default_kernel(op, node);
  if (UserKernel kernel = find_user_kernel(op.type, plan.kernel)) {
    plan.adapter = std::make_unique<UserAdapter>(op, node, std::move(kernel));
  } else if (plan.kernel.empty() && options.tuning.contains(plan.signature)) {
    auto tuned = std::make_unique<Tuned>();
    std::vector<std::string> names;
    for (const auto& [rows, kernel] : options.tuning.at(plan.signature)) {
      tuned->adapters.push_back(op.create(node, {kernel, options, true}));
      tuned->timed_rows.push_back(static_cast<double>(rows));
      names.push_back(concat(kernel, '@', rows));
    }
    plan.kernel = join(names, ",");
    plan.adapter = std::move(tuned);
  } else {
    const bool asked = !plan.kernel.empty();
    if (!asked) plan.kernel = variant;
    plan.adapter = op.create(node, {plan.kernel, options, asked});
  }
  return plan;
}

}  // namespace catlass
