#include "nodes/plan.h"

#include <cmath>

#include "core/buffer.h"
#include "core/json.h"
#include "core/scalar.h"
#include "registry/user_kernels.h"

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

class UserAdapter final : public Adapter {
 public:
  UserAdapter(const OpDef& op, const Node& node, UserKernel kernel)
      : kernel_(std::move(kernel)), inputs_(node.inputs.size()), output_types_(node.output_types) {
    std::vector<std::pair<std::string, std::string>> fields;
    for (const AttributeDef& def : op.attributes) {
      if (!def.fixed) fields.emplace_back(def.name, value_json(node.attributes.at(def.name)));
    }
    attributes_ = json::object(fields);
  }

  void run(const Call& call) const override {
    UserCall request = {attributes_, {}, output_types_, [&](size_t index, const Shape& shape) {
                          return call.output(index, shape);
                        }};
    for (size_t index = 0; index < inputs_; ++index) request.inputs.push_back(call.input(index));
    kernel_(request);
  }

  const char* compute() const override { return "user"; }

 private:
  UserKernel kernel_;
  size_t inputs_;
  std::vector<DType> output_types_;
  std::string attributes_;
};

// Several adapters of one node. Their packed weights are one copy, since equal constants are shared.
class Several : public Adapter {
 public:
  bool prepack(size_t index) override {
    bool all = true;
    for (const auto& adapter : adapters) all &= adapter->prepack(index);
    return all;
  }
  int64_t packed_bytes() const override { return adapters[0]->packed_bytes(); }
  const char* compute() const override { return adapters[0]->compute(); }

  std::vector<std::unique_ptr<Adapter>> adapters;
};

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

// Passes a call on, keeping sight of output 0. With `diverted`, all outputs go to scratch memory.
class WatchedCall final : public Call {
 public:
  WatchedCall(const Call& call, bool diverted) : call_(call), diverted_(diverted) {}

  Tensor input(size_t index) const override { return call_.input(index); }
  int threads() const override { return call_.threads(); }
  void run(int lanes, void (*task)(void*, size_t), void* state) const override {
    call_.run(lanes, task, state);
  }
  void* output(size_t index, const Shape& shape) const override {
    void* data = diverted_ ? scratch_.emplace_back(shape.count()).data() : call_.output(index, shape);
    if (index == 0) result = {DType::kNone, shape, data};
    return data;
  }

  mutable Tensor result;

 private:
  const Call& call_;
  bool diverted_;
  mutable std::vector<Buffer<float>> scratch_;
};

class Checked final : public Several {
 public:
  Checked(DType type, std::atomic<float>& error) : type_(type), error_(error) {}

  void run(const Call& call) const override {
    // The reference goes first, because the real run may update a cache in place.
    const WatchedCall expected(call, true), found(call, false);
    adapters[1]->run(expected);
    adapters[0]->run(found);
    const auto at = [&](const WatchedCall& side, int64_t i) -> double {
      return is_float(type_) ? read_float(side.result.data, type_, i)
                             : static_cast<double>(read_index(side.result.data, type_, i));
    };
    double worst = found.result.shape == expected.result.shape ? 0 : kWrong, largest = 1e-30;
    for (int64_t i = 0, count = expected.result.shape.count(); i < count && worst < kWrong; ++i) {
      const double wanted = at(expected, i), difference = std::abs(at(found, i) - wanted);
      if (!std::isfinite(wanted)) continue;
      largest = std::max(largest, std::abs(wanted));
      worst = difference < kWrong ? std::max(worst, difference) : kWrong;
    }
    error_ = std::max<float>(error_, static_cast<float>(std::min(worst / largest, kWrong)));
  }

 private:
  static constexpr double kWrong = 1e30;
  DType type_;
  std::atomic<float>& error_;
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
    if (!asked) plan.kernel = op.kernels().front().name;
    plan.adapter = op.create(node, {plan.kernel, options, asked});
  }
  return plan;
}

void add_check(Plan& plan, const OpDef& op, const Node& node, const Options& options,
               std::atomic<float>& error) {
  auto checked = std::make_unique<Checked>(node.output_types.at(0), error);
  checked->adapters.push_back(std::move(plan.adapter));
  checked->adapters.push_back(op.create(node, {"reference", options, true}));
  plan.adapter = std::move(checked);
}

}  // namespace catlass
