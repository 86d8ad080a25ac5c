// The CPU runs every op, with the built-in kernels and with those that users register.
#include "backends/backend.h"
#include "backends/native_adapter.h"
#include "backends/several.h"

namespace catlass {
namespace {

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

std::unique_ptr<Adapter> tuned_adapter(const OpDef& op, const Node& node, const Options& options,
                                       const std::string& name) {
  const CatlassKernel* native = options.library_kernel(op.type, name);
  if (!native) return op.adapter.create(node, {name, options, true});
  if (&op != find_op(op.domain, op.type))
    fail("the tuning file chooses the kernel '", name, "', which cannot run fused nodes; give it in a rule");
  if (const std::string reason = why_declined(*native, op, node, options); !reason.empty())
    fail("the tuning file chooses for this node, but ", reason, "; run catlass-ep tune again");
  return make_native_adapter(*native, op, node, options);
}

std::vector<Offer> every_op() {
  std::vector<Offer> offers;
  for (const OpDef& op : all_ops()) offers.push_back({&op, op.adapter.kernels()});
  return offers;
}

struct Cpu final : Backend {
  Cpu() : Backend("cpu", every_op()) {}

  void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
              const std::string& variant) const override {
    if (const CatlassKernel* native = options.library_kernel(op.type, plan.kernel)) {
      plan.note = why_declined(*native, op, node, options);
      if (plan.note.empty()) {
        plan.adapter = make_native_adapter(*native, op, node, options);
        return;
      }
      if (options.node_rules.contains(node.name)) fail("a rule names this node, but ", plan.note);
      plan.kernel.clear();
    }
    if (const auto builder = find_user_kernel(op.type, plan.kernel)) {
      use_python_kernel(plan, *builder, op, node, false);
    } else if (plan.kernel.empty() && options.tuning.contains(plan.signature)) {
      auto tuned = std::make_unique<Tuned>();
      std::vector<std::string> names;
      for (const auto& [rows, kernel] : options.tuning.at(plan.signature)) {
        tuned->adapters.push_back(tuned_adapter(op, node, options, kernel));
        tuned->timed_rows.push_back(static_cast<double>(rows));
        names.push_back(concat(kernel, '@', rows));
      }
      plan.kernel = join(names, ",");
      plan.adapter = std::move(tuned);
    } else {
      const bool asked = !plan.kernel.empty();
      if (!asked) plan.kernel = variant;
      plan.adapter = op.adapter.create(node, {plan.kernel, options, asked});
    }
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const auto& backend = *new Cpu;
  return backend;
}

}  // namespace catlass
