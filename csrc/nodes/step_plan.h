// A session's nodes as one fixed list of calls, with buffers of its own.
//
// A decode step is hundreds of nodes that take microseconds each, so onnxruntime's work between them weighs
// much, and only one thread does it. A plan calls the same adapters, and so gives the same bits.
#pragma once

#include <span>

#include "core/buffer.h"
#include "nodes/runnable.h"

namespace catlass {

// These add up over all runs of a plan.
struct StepCounts {
  int64_t runs = 0;
  int64_t nanoseconds = 0;
  int64_t barriers = 0;  // at which all threads wait for the slowest
  int64_t parallel_nanoseconds = 0;
};

// For one thread at a time. The session must outlive it.
class StepPlan {
 public:
  // Declines if an output depends on a node that only onnxruntime can run.
  StepPlan(std::shared_ptr<SessionRecord> session, std::span<const std::string> inputs,
           std::span<const std::string> outputs);

  // Both count in the order given above, and hold until they are bound again. An output that is bound to no
  // tensor goes to the plan's own memory.
  void bind_input(size_t index, const Tensor& tensor) { values_.at(index).tensor = tensor; }
  void bind_output(size_t index, const Tensor& tensor) { values_[outputs_.at(index)].bound = tensor; }
  void run();
  const Tensor& output(size_t index) const { return values_[outputs_.at(index)].tensor; }

  StepCounts counts;

 private:
  class NodeCall;
  static constexpr size_t kNone = SIZE_MAX;

  struct Value {
    Tensor tensor = {};
    Tensor bound = {};
    size_t buffer = kNone;
    size_t last_use = 0;
  };
  struct Step {
    std::shared_ptr<const Runnable> node;
    std::vector<size_t> inputs, outputs;  // values
    Range lines = {};                     // in lines_
  };
  struct Storage {
    Buffer<char> memory;
    int64_t bytes = 0;
  };

  void share_buffers();
  void list_lines(Step& step);

  std::shared_ptr<SessionRecord> session_;
  std::vector<Value> values_;
  std::vector<size_t> outputs_;
  std::vector<Step> steps_;
  std::vector<Storage> buffers_;
  std::vector<const std::byte*>
      lines_;  // the cache lines that each step reads before it comes to its weights
};

}  // namespace catlass
