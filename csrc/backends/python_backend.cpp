// A back end that is written in Python takes the nodes that the CPU would, and replaces their kernels.
#include <atomic>

#include "backends/backend.h"
#include "backends/native_adapter.h"

namespace catlass {
namespace {

struct PythonBackend final : Backend {
  explicit PythonBackend(const char* name) : Backend(name, cpu_backend().offers) { is_python = true; }

  mutable std::atomic<const KernelBuilder*> builder = nullptr;

  void connect(const KernelBuilder& given) const override { builder = new KernelBuilder(given); }

  // Python's kernels take nodes as the model stores them.
  void adjust(Options& options) const override { options.fuses = false; }

  void open() const override {
    if (!builder) fail("backend=", name, " runs in Python, so open the model with catlass_ep.create_session");
  }

  void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
              const std::string& variant) const override {
    cpu_backend().choose(plan, op, node, options, variant);
  }

  // A node stays on the CPU if a rule names its kernel, or if the builder leaves it there.
  void prepare(Plan& plan, const OpDef& op, const Node& node, const Options& options) const override {
    if (!options.rule_for(op.type, node.name).kernel.empty()) return;
    open();
    if (use_python_kernel(plan, *builder, op, node, true)) plan.kernel = name;
  }
};

}  // namespace

const Backend* make_python_backend(const char* name, const char* caveat) {
  auto* backend = new PythonBackend(name);
  backend->caveat = caveat;
  return backend;
}

}  // namespace catlass
