#include "nodes/step_plan.h"

#include "platform/thread_pool.h"

namespace catlass {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMostFetchedBytes = 4096;  // of a constant

int64_t nanoseconds_since(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

}  // namespace

class StepPlan::NodeCall final : public Call {
 public:
  NodeCall(StepPlan& plan, const Step& step) : plan_(plan), step_(step) {}

  Tensor input(size_t index) const override {
    if (index >= step_.inputs.size()) return {};
    const size_t value = step_.inputs[index];
    return value == kNone ? step_.node->inputs[index].constant : plan_.values_[value].tensor;
  }

  void* output(size_t index, const Shape& shape) const override {
    if (index >= step_.outputs.size()) fail("output ", index, " is missing");
    Value& value = plan_.values_[step_.outputs[index]];
    const DType type = step_.node->output_types[index];
    if (value.bound) {
      if (value.bound.shape != shape || value.bound.dtype != type)
        fail("output ", index, " is ", type, ' ', shape, ", but is bound to ", value.bound.dtype, ' ',
             value.bound.shape);
      value.tensor = value.bound;
    } else {
      Storage& storage = plan_.buffers_[value.buffer];
      const int64_t bytes = checked_product(shape.count(), size_of(type));
      if (bytes >= storage.bytes) storage = {Buffer<char>(bytes + 1), bytes + 1};
      value.tensor = {type, shape, storage.memory.data()};
    }
    return const_cast<void*>(value.tensor.data);
  }

  void report(Cost cost) const override { step_.node->record->add(cost); }
  int threads() const override { return step_.node->threads; }

  void run(const ParallelStep& step) const override {
    step_.node->record->lanes.store(step.lanes, std::memory_order_relaxed);
    const auto start = Clock::now();
    // Within a parallel step, the other lanes take over what lane 0 does not get to.
    struct Extended {
      const ParallelStep& step;
      const NodeCall& call;
    } extended = {step, *this};
    const auto task = [](void* state, size_t lane) {
      const auto& [own, call] = *static_cast<Extended*>(state);
      if (lane == 0) call.fetch_following();
      own.task(own.state, lane);
    };
    run_on_own_threads({step.lanes, task, &extended, step.items, step.reads});
    plan_.counts.parallel_nanoseconds += nanoseconds_since(start);
    ++plan_.counts.barriers;
  }

 private:
  // A norm has no parallel step of its own, so it covers two. A CPU would drop so many prefetch hints.
  void fetch_following() const {
    const Step* last = &step_ + std::min<ptrdiff_t>(2, &plan_.steps_.back() - &step_);
    for (int64_t line = step_.lines.end; line < last->lines.end; ++line)
      (void)*static_cast<const volatile std::byte*>(plan_.lines_[line]);
  }

  StepPlan& plan_;
  const Step& step_;
};

StepPlan::StepPlan(std::shared_ptr<SessionRecord> session, std::span<const std::string> inputs,
                   std::span<const std::string> outputs)
    : session_(std::move(session)), values_(inputs.size()) {
  std::map<std::string, size_t> known = {{"", kNone}};
  for (size_t index = 0; index < inputs.size(); ++index) known[inputs[index]] = index;
  // Depth first, so that a node comes after those that it reads.
  for (std::vector<std::string> wanted(outputs.begin(), outputs.end()); !wanted.empty();) {
    if (known.contains(wanted.back())) {
      wanted.pop_back();
      continue;
    }
    Step step = {session_->producer(wanted.back()), {}, {}};
    if (!step.node) decline("only onnxruntime can compute '", wanted.back(), "'");
    for (const Runnable::Input& input : step.node->inputs) {
      if (const auto found = known.find(input.name); found != known.end()) {
        step.inputs.push_back(found->second);
      } else {
        wanted.push_back(input.name);
      }
    }
    if (step.inputs.size() < step.node->inputs.size()) continue;
    for (const std::string& name : step.node->outputs) {
      step.outputs.push_back(values_.size());
      known.emplace(name, values_.size());
      values_.push_back({.last_use = steps_.size()});
    }
    for (const size_t value : step.inputs) {
      if (value != kNone) values_[value].last_use = steps_.size();
    }
    steps_.push_back(std::move(step));
  }
  for (const std::string& name : outputs) values_[outputs_.emplace_back(known.at(name))].last_use = kNone;
  share_buffers();
  for (Step& step : steps_) list_lines(step);
}

// The weights push all else out of the caches. Found one by one through pointers, each of these lines would
// make all threads wait for memory.
void StepPlan::list_lines(Step& step) {
  const Runnable& node = *step.node;
  std::vector<std::span<const std::byte>> parts = node.adapter->own_memory();
  parts.insert(parts.end(),
               {memory_of(*node.adapter), memory_of(node), std::as_bytes(std::span(step.inputs)),
                std::as_bytes(std::span(step.outputs)), std::as_bytes(std::span(node.output_types))});
  // Other threads may be adding to the counters, so this reads their neighbour.
  if (node.record) parts.push_back(memory_of(node.record->compute));
  for (const size_t value : step.outputs) parts.push_back(memory_of(values_[value]));
  for (size_t index = 0; index < step.inputs.size(); ++index) {
    const Tensor& constant = node.inputs[index].constant;
    if (step.inputs[index] != kNone) parts.push_back(memory_of(values_[step.inputs[index]].tensor));
    if (step.inputs[index] == kNone) parts.push_back(memory_of(constant));
    if (constant && constant.shape.count() > 0)
      parts.emplace_back(
          static_cast<const std::byte*>(constant.data),
          std::min<int64_t>(constant.shape.count() * bits_of(constant.dtype) / 8, kMostFetchedBytes));
  }
  step.lines.begin = std::ssize(lines_);
  for (const auto part : parts) {
    for (size_t byte = 0; byte < part.size(); byte += kCacheLine) lines_.push_back(&part[byte]);
    if (!part.empty()) lines_.push_back(&part.back());
  }
  step.lines.end = std::ssize(lines_);
}

// The buffer that was freed last is taken first, since it is still in the cache.
void StepPlan::share_buffers() {
  std::vector<size_t> free;
  for (size_t index = 0; index < steps_.size(); ++index) {
    for (const size_t value : steps_[index].outputs) {
      if (free.empty()) free.push_back(buffers_.size()), buffers_.emplace_back();
      values_[value].buffer = free.back();
      free.pop_back();
    }
    for (const auto* used : {&steps_[index].inputs, &steps_[index].outputs}) {
      for (const size_t value : *used) {
        if (value == kNone || values_[value].buffer == kNone || values_[value].last_use != index) continue;
        free.push_back(values_[value].buffer);
        values_[value].last_use = kNone;
      }
    }
  }
}

void StepPlan::run() {
  const auto start = Clock::now();
  for (const Step& step : steps_) {
    try {
      step.node->run(NodeCall(*this, step));
    } catch (const std::bad_alloc&) {
      fail(step.node->label, ": out of memory");
    } catch (const std::exception& error) {
      fail(step.node->label, ": ", error.what());
    }
  }
  counts.nanoseconds += nanoseconds_since(start);
  ++counts.runs;
}

}  // namespace catlass
