#include "backends/native_adapter.h"

#include "core/json.h"
#include "cpu/schedule/parallel.h"

namespace catlass {
namespace {

CatlassArray array_of(const Tensor& tensor, bool has_shape, bool is_constant) {
  const bool is_known =
      has_shape && std::ranges::all_of(tensor.shape, [](int64_t size) { return size >= 0; });
  return {static_cast<int32_t>(tensor.dtype),
          has_shape || !tensor ? tensor.shape.rank() : -1,
          tensor.shape.begin(),
          !tensor    ? 0
          : is_known ? tensor.shape.count()
                     : -1,
          is_constant,
          tensor.data};
}

// An exception must not pass through the library's frames, so a callback keeps it for later.
class Callbacks {
 public:
  template <class Body>
  auto guarded(Body body) const noexcept -> decltype(body()) {
    try {
      return body();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
      return decltype(body())();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  mutable std::exception_ptr error_;
};

class NodeView : public CatlassNode, public Callbacks {
 public:
  NodeView(const OpDef& op, const Node& node, const std::string& session_isa, bool with_data) : node_(node) {
    for (size_t index = 0; index < op.inputs.size(); ++index) {
      const StaticInput& input = node.input(index);
      arrays_.push_back(array_of(input, input.has_shape, input.constant));
      if (!with_data || !input.constant) arrays_.back().data = nullptr;
    }
    for (size_t index = 0; index < op.outputs.size(); ++index)
      types_.push_back(node.has_output(index) ? static_cast<int32_t>(node.output_types[index]) : 0);
    static_cast<CatlassNode&>(*this) = {
        node.name.c_str(),
        op.domain,
        arrays_.data(),
        arrays_.size(),
        types_.data(),
        types_.size(),
        session_isa.c_str(),
        [](const CatlassNode* self, const char* key) { return read<int64_t>(self, key, "an integer"); },
        [](const CatlassNode* self, const char* key) { return read<float>(self, key, "a float"); },
        [](const CatlassNode* self, const char* key) {
          return read<std::string>(self, key, "a text").c_str();
        },
        [](const CatlassNode* self, const char* key, size_t* count) {
          const Integers& list = read<Integers>(self, key, "a list");
          *count = list.size();
          return list.data();
        }};
  }

 private:
  template <class T>
  static const T& read(const CatlassNode* view, const char* key, const char* kind) noexcept {
    static const T nothing = {};
    const NodeView& self = *static_cast<const NodeView*>(view);
    const T* value = self.guarded([&] {
      const auto found = self.node_.attributes.find(key);
      if (found == self.node_.attributes.end() || !std::holds_alternative<T>(found->second))
        fail("the kernel asks for the attribute '", key, "' as ", kind, ", but the op has none such");
      return &std::get<T>(found->second);
    });
    return value ? *value : nothing;
  }

  const Node& node_;
  std::vector<CatlassArray> arrays_;
  std::vector<int32_t> types_;
};

bool is_dropped(const Node& node, uint64_t dropped, size_t index) {
  return index < 64 && (dropped >> index & 1) && node.input(index).constant;
}

class RunView : public CatlassRun, public Callbacks {
 public:
  RunView(const Call& call, const Node& node, size_t count, uint64_t dropped)
      : call_(call), node_(node), tensors_(count) {
    for (size_t index = 0; index < count; ++index) {
      if (node.input(index) && !is_dropped(node, dropped, index)) tensors_[index] = call.input(index);
      arrays_.push_back(array_of(tensors_[index], true, node.input(index).constant));
    }
    static_cast<CatlassRun&>(*this) = {arrays_.data(), count, allocate, call.threads(), share};
  }

  void check_outputs(const char* kernel) const {
    for (size_t index = 0; index < node_.outputs.size(); ++index) {
      if (node_.has_output(index) && !has_written(index))
        fail("the kernel '", kernel, "' did not ask for output ", index);
    }
  }

 private:
  bool has_written(size_t index) const { return written_ >> index & 1; }

  static void* allocate(const CatlassRun* view, size_t index, const int64_t* sizes, int32_t rank) noexcept {
    const RunView& self = *static_cast<const RunView*>(view);
    return self.guarded([&] {
      if (!self.node_.has_output(index) || self.has_written(index))
        fail("the kernel asks for output ", index, ", which the node lacks or has got already");
      if (rank < 0 || std::any_of(sizes, sizes + rank, [](int64_t size) { return size < 0; }))
        fail("the kernel gives output ", index, " a negative rank or size");
      self.written_ |= uint64_t{1} << index;
      // An empty output has no memory, but null would mean a failure.
      static char empty;
      void* data = self.call_.output(index, Shape(std::span(sizes, rank)));
      return data ? data : &empty;
    });
  }

  static void share(const CatlassRun* view, int64_t items, void (*work)(void*, int64_t, int32_t),
                    void* context) noexcept {
    const RunView& self = *static_cast<const RunView*>(view);
    self.guarded([&] {
      cpu::for_each_item(self.call_, self.threads, items,
                         [&](int lane, int64_t item) { work(context, item, lane); });
    });
  }

  const Call& call_;
  const Node& node_;
  std::vector<Tensor> tensors_;  // the arrays point to their shapes
  std::vector<CatlassArray> arrays_;
  mutable uint64_t written_ = 0;
};

class NativeAdapter final : public Adapter {
 public:
  NativeAdapter(const CatlassKernel& kernel, const OpDef& op, const Node& node, const std::string& isa)
      : kernel_(kernel), op_(op), node_(node), isa_(isa) {}
  ~NativeAdapter() override {
    if (is_prepared_ && kernel_.prepare && kernel_.release) kernel_.release(state_);
  }

  bool prepack(size_t index) override {
    prepare(nullptr);
    return is_dropped(node_, dropped_, index);
  }

  void run(const Call& call) const override {
    prepare(&call);
    const RunView view(call, node_, op_.inputs.size(), dropped_);
    const char* error = kernel_.run(state_, &view);
    view.rethrow();
    if (error) fail("the kernel '", kernel_.name, "' failed: ", error);
    view.check_outputs(kernel_.name);
  }

  const char* compute() const override { return "user"; }

 private:
  // Where onnxruntime offers no constant for packing, the first run brings them.
  void prepare(const Call* call) const {
    if (is_prepared_) return;
    const std::lock_guard lock(mutex_);
    if (is_prepared_) return;
    Node node = node_;
    for (size_t index = 0; call && index < node.inputs.size(); ++index) {
      if (node.inputs[index].constant) node.inputs[index].data = call->input(index).data;
    }
    const NodeView view(op_, node, isa_, true);
    const char* error = kernel_.prepare ? kernel_.prepare(&view, &state_, &dropped_) : nullptr;
    try {
      view.rethrow();
    } catch (...) {
      if (!error && kernel_.release) kernel_.release(state_);
      throw;
    }
    if (error) fail("the kernel '", kernel_.name, "' failed to prepare: ", error);
    is_prepared_ = true;
  }

  const CatlassKernel& kernel_;
  const OpDef& op_;
  const Node node_;  // its constants' data is valid until they are packed
  const std::string isa_;
  mutable std::mutex mutex_;
  mutable std::atomic<bool> is_prepared_ = false;
  mutable void* state_ = nullptr;
  mutable uint64_t dropped_ = 0;
};

class PythonAdapter final : public Adapter {
 public:
  PythonAdapter(const KernelBuilder& builder, const BuiltKernel& kernel, const Node& node)
      : builder_(builder), kernel_(kernel), node_(node) {}
  ~PythonAdapter() override { builder_.release(kernel_.state); }

  bool prepack(size_t index) override { return is_dropped(node_, kernel_.dropped, index); }

  void run(const Call& call) const override {
    const RunView view(call, node_, node_.inputs.size(), kernel_.dropped);
    const char* error = builder_.run(kernel_.state, &view);
    view.rethrow();
    if (error) fail(error);
    view.check_outputs("python");
  }

  const char* compute() const override { return kernel_.compute; }

 private:
  const KernelBuilder builder_;
  const BuiltKernel kernel_;
  const Node node_;
};

}  // namespace

std::string why_declined(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                         const Options& options) {
  const NodeView view(op, node, options.isa, false);
  const char* reason = kernel.declines ? kernel.declines(&view) : nullptr;
  view.rethrow();
  return reason ? concat("the kernel '", kernel.name, "' declines it: ", reason) : "";
}

std::unique_ptr<Adapter> make_native_adapter(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                                             const Options& options) {
  return std::make_unique<NativeAdapter>(kernel, op, node, options.isa);
}

bool use_python_kernel(Plan& plan, const KernelBuilder& builder, const OpDef& op, const Node& node,
                       bool with_data) {
  std::vector<std::pair<std::string, std::string>> attributes;
  for (const AttributeDef& def : op.attributes) {
    if (!def.fixed) attributes.emplace_back(def.name, value_json(node.attributes.at(def.name)));
  }
  const NodeView view(op, node, plan.isa, with_data);
  BuiltKernel kernel;
  const char* error = builder.build(builder.state, op.type, json::object(attributes).c_str(), &view, &kernel);
  if (error) fail(error);
  if (!kernel.state) return false;
  if (*kernel.device) plan.isa = kernel.device;
  plan.adapter = std::make_unique<PythonAdapter>(builder, kernel, node);
  return true;
}

}  // namespace catlass
