#include "backends/native_adapter.h"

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

class ShownNode : public CatlassNode, public Callbacks {
 public:
  ShownNode(const OpDef& op, const Node& node, const std::string& session_isa, bool with_data) : node_(node) {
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
          return *count = list.size(), list.data();
        }};
  }

 private:
  template <class T>
  static const T& read(const CatlassNode* shown, const char* key, const char* kind) noexcept {
    static const T nothing = {};
    const ShownNode& self = *static_cast<const ShownNode*>(shown);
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

class ShownRun : public CatlassRun, public Callbacks {
 public:
  ShownRun(const Call& call, const Node& node, std::span<const CatlassArray> arrays)
      : CatlassRun{arrays.data(), arrays.size(), allocate, call.threads(), share}, call_(call), node_(node) {}

  bool has_written(size_t index) const { return written_ >> index & 1; }

 private:
  static void* allocate(const CatlassRun* shown, size_t index, const int64_t* sizes, int32_t rank) noexcept {
    const ShownRun& self = *static_cast<const ShownRun*>(shown);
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

  static void share(const CatlassRun* shown, int64_t items, void (*work)(void*, int64_t, int32_t),
                    void* context) noexcept {
    const ShownRun& self = *static_cast<const ShownRun*>(shown);
    self.guarded([&] {
      cpu::for_each_item(self.call_, self.threads, items,
                         [&](int lane, int64_t item) { work(context, item, lane); });
    });
  }

  const Call& call_;
  const Node& node_;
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
    return is_dropped(index);
  }

  void run(const Call& call) const override {
    prepare(&call);
    std::vector<Tensor> tensors(op_.inputs.size());
    std::vector<CatlassArray> arrays(tensors.size());
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (node_.input(index) && !is_dropped(index)) tensors[index] = call.input(index);
      arrays[index] = array_of(tensors[index], true, node_.input(index).constant);
    }
    const ShownRun shown(call, node_, arrays);
    const char* error = kernel_.run(state_, &shown);
    shown.rethrow();
    if (error) fail("the kernel '", kernel_.name, "' failed: ", error);
    for (size_t index = 0; index < node_.outputs.size(); ++index) {
      if (node_.has_output(index) && !shown.has_written(index))
        fail("the kernel '", kernel_.name, "' did not ask for output ", index);
    }
  }

  const char* compute() const override { return "user"; }

 private:
  bool is_dropped(size_t index) const {
    return index < 64 && (dropped_ >> index & 1) && node_.input(index).constant;
  }

  // Where onnxruntime offers no constant for packing, the first run brings them.
  void prepare(const Call* call) const {
    if (is_prepared_) return;
    const std::lock_guard lock(mutex_);
    if (is_prepared_) return;
    Node node = node_;
    for (size_t index = 0; call && index < node.inputs.size(); ++index) {
      if (node.inputs[index].constant) node.inputs[index].data = call->input(index).data;
    }
    const ShownNode shown(op_, node, isa_, true);
    const char* error = kernel_.prepare ? kernel_.prepare(&shown, &state_, &dropped_) : nullptr;
    try {
      shown.rethrow();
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

}  // namespace

std::string why_declined(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                         const Options& options) {
  const ShownNode shown(op, node, options.isa, false);
  const char* reason = kernel.declines ? kernel.declines(&shown) : nullptr;
  shown.rethrow();
  return reason ? concat("the kernel '", kernel.name, "' declines it: ", reason) : "";
}

std::unique_ptr<Adapter> make_native_adapter(const CatlassKernel& kernel, const OpDef& op, const Node& node,
                                             const Options& options) {
  return std::make_unique<NativeAdapter>(kernel, op, node, options.isa);
}

}  // namespace catlass
