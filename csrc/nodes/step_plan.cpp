#include "nodes/step_plan.h"

#include "platform/thread_pool.h"

namespace catlass {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMostPreloadedBytes = 4096;  // of each constant

int64_t nanoseconds_since(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

}  // namespace

class StepPlan::NodeCall final : public Call {
 public:
  NodeCall(StepPlan& plan, const PlannedNode& node) : plan_(plan), node_(node) {}

  Tensor input(size_t index) const override {
    if (index >= node_.inputs.size()) return {};
    const size_t value = node_.inputs[index];
    return value == kNone ? Tensor(node_.runnable->inputs[index].constant) : plan_.values_[value].tensor;
  }

  void* output(size_t index, const Shape& shape) const override {
    if (index >= node_.outputs.size()) fail("output ", index, " is missing");
    Value& value = plan_.values_[node_.outputs[index]];
    const DType type = node_.runnable->output_types[index];
    if (value.bound) {
      if (value.bound.shape != shape || value.bound.dtype != type)
        fail("output ", index, " is ", type, ' ', shape, ", but is bound to ", value.bound.dtype, ' ',
             value.bound.shape);
      value.tensor = value.bound;
    } else {
      Storage& storage = plan_.buffers_[value.buffer];
      const int64_t bytes = checked_product(shape.count(), size_of(type));
      // One byte more gives even an empty tensor an address.
      if (bytes >= storage.bytes) storage = {Buffer<char>(bytes + 1), bytes + 1};
      value.tensor = {type, shape, storage.memory.data()};
    }
    return const_cast<void*>(value.tensor.data);
  }

  void report(Cost cost) const override { node_.runnable->record->add(cost); }
  int threads() const override { return node_.runnable->threads; }

  void run(const ParallelStep& step) const override {
    node_.runnable->record->lanes.store(step.lanes, std::memory_order_relaxed);
    const auto start = Clock::now();
    // Lane 0 preloads before it starts its share. Meanwhile the other lanes take over some of its items.
    struct Context {
      const ParallelStep& step;
      const NodeCall& call;
    } context = {step, *this};
    const auto task = [](void* state, size_t lane) {
      const auto& [original, call] = *static_cast<Context*>(state);
      if (lane == 0) call.preload_next_nodes();
      original.task(original.state, lane);
    };
    run_on_own_threads({step.lanes, task, &context, step.items, step.reads});
    plan_.counts.parallel_nanoseconds += nanoseconds_since(start);
    ++plan_.counts.barriers;
  }

 private:
  // Preloads the next two nodes, since norms run serially. Uses real loads, because the CPU drops bursts of
  // prefetches.
  void preload_next_nodes() const {
    const PlannedNode& last = *(&node_ + std::min<ptrdiff_t>(2, &plan_.nodes_.back() - &node_));
    for (size_t index = node_.preloads_end; index < last.preloads_end; ++index)
      (void)*static_cast<const volatile std::byte*>(plan_.preloads_[index]);
  }

  StepPlan& plan_;
  const PlannedNode& node_;
};

StepPlan::StepPlan(std::shared_ptr<SessionRecord> session, std::span<const std::string> inputs,
                   std::span<const std::string> outputs)
    : session_(std::move(session)), values_(inputs.size()) {
  std::map<std::string, size_t> known = {{"", kNone}};
  for (size_t index = 0; index < inputs.size(); ++index) known[inputs[index]] = index;
  // Walks back from the outputs, depth first. A node is listed once all its inputs are known.
  for (std::vector<std::string> wanted(outputs.begin(), outputs.end()); !wanted.empty();) {
    if (known.contains(wanted.back())) {
      wanted.pop_back();
      continue;
    }
    PlannedNode node = {session_->producer(wanted.back()), {}, {}};
    if (!node.runnable) decline("only onnxruntime can compute '", wanted.back(), "'");
    if (!node.runnable->adapter) decline("only onnxruntime can run ", node.runnable->label);
    for (const Runnable::Input& input : node.runnable->inputs) {
      if (const auto found = known.find(input.name); found != known.end()) {
        node.inputs.push_back(found->second);
      } else {
        wanted.push_back(input.name);
      }
    }
    if (node.inputs.size() < node.runnable->inputs.size()) continue;
    for (const std::string& name : node.runnable->outputs) {
      node.outputs.push_back(values_.size());
      known.emplace(name, values_.size());
      values_.push_back({.last_use = nodes_.size()});
    }
    for (const size_t value : node.inputs) {
      if (value != kNone) values_[value].last_use = nodes_.size();
    }
    nodes_.push_back(std::move(node));
  }
  for (const std::string& name : outputs) {
    outputs_.push_back(known.at(name));
    values_[outputs_.back()].last_use = kNone;
  }
  share_buffers();
  for (PlannedNode& node : nodes_) list_preloads(node);
}

// Streaming the weights evicts everything else from the CPU's caches. Without preloading, a node would miss
// on each of its small structures in turn, while all other threads wait.
void StepPlan::list_preloads(PlannedNode& node) {
  const Runnable& runnable = *node.runnable;
  std::vector<std::span<const std::byte>> parts = runnable.adapter->own_memory();
  parts.insert(parts.end(),
               {memory_of(*runnable.adapter), memory_of(runnable), std::as_bytes(std::span(node.inputs)),
                std::as_bytes(std::span(node.outputs)), std::as_bytes(std::span(runnable.output_types))});
  // Reading the counters would race with other threads, so preload the field beside them.
  if (runnable.record) parts.push_back(memory_of(runnable.record->compute));
  for (const size_t value : node.outputs) parts.push_back(memory_of(values_[value]));
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    const Tensor& constant = runnable.inputs[index].constant;
    const size_t value = node.inputs[index];
    parts.push_back(memory_of(value == kNone ? constant : values_[value].tensor));
    if (constant && constant.shape.count() > 0)
      parts.emplace_back(
          static_cast<const std::byte*>(constant.data),
          std::min<int64_t>(constant.shape.count() * bits_of(constant.dtype) / 8, kMostPreloadedBytes));
  }
  for (const auto part : parts) {
    for (size_t byte = 0; byte < part.size(); byte += kCacheLine) preloads_.push_back(&part[byte]);
    if (!part.empty()) preloads_.push_back(&part.back());
  }
  node.preloads_end = preloads_.size();
}

// Values whose lives do not overlap share a buffer. The one freed last is reused first, since it is still in
// the CPU's cache.
void StepPlan::share_buffers() {
  std::vector<size_t> free;
  size_t count = 0;
  for (size_t index = 0; index < nodes_.size(); ++index) {
    for (const size_t value : nodes_[index].outputs) {
      if (free.empty()) free.push_back(count++);
      values_[value].buffer = free.back();
      free.pop_back();
    }
    for (const auto* used : {&nodes_[index].inputs, &nodes_[index].outputs}) {
      for (const size_t value : *used) {
        if (value == kNone || values_[value].buffer == kNone || values_[value].last_use != index) continue;
        free.push_back(values_[value].buffer);
        values_[value].last_use = kNone;  // in case the node reads the value twice
      }
    }
  }
  buffers_.resize(count);
}

void StepPlan::run() {
  const auto start = Clock::now();
  for (const PlannedNode& node : nodes_) {
    try {
      node.runnable->run(NodeCall(*this, node));
    } catch (const std::bad_alloc&) {
      fail(node.runnable->label, ": out of memory");
    } catch (const std::exception& error) {
      fail(node.runnable->label, ": ", error.what());
    }
  }
  counts.nanoseconds += nanoseconds_since(start);
  ++counts.runs;
}

}  // namespace catlass
