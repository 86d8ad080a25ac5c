// A session's nodes as one fixed list of calls, with buffers of its own.
//
// A decode step is hundreds of nodes that take microseconds each. onnxruntime's work between them is a large
// share of that, and runs on one thread. A plan skips it, and calls the same adapters for the same bits.
#pragma once

#include <span>

#include "core/buffer.h"
#include "nodes/runnable.h"

namespace catlass {

// Totals over all runs of a plan.
struct StepCounts {
  int64_t runs = 0;
  int64_t nanoseconds = 0;
  int64_t barriers = 0;  // points at which all threads wait for the slowest
  int64_t parallel_nanoseconds = 0;
};

// One thread at a time may use a plan. The session must outlive the plan.
class StepPlan {
 public:
  // Declines if an output depends on a node that only onnxruntime can run.
  StepPlan(std::shared_ptr<SessionRecord> session, std::span<const std::string> inputs,
           std::span<const std::string> outputs);

  // Indices follow the constructor's lists. A binding lasts until the next one. An unbound output goes to the
  // plan's own memory.
  void bind_input(size_t index, const Tensor& tensor) { values_.at(index).tensor = tensor; }
  void bind_output(size_t index, const Tensor& tensor) { values_[outputs_.at(index)].bound = tensor; }
  void run();

  StepCounts counts;

 private:
  class NodeCall;
  static constexpr size_t kNone = SIZE_MAX;

  // An input of the graph, or an output of a node.
  struct Value {
    Tensor tensor = {};
    Tensor bound = {};      // where the caller wants an output
    size_t buffer = kNone;  // where it goes otherwise
    size_t last_use = 0;    // the last node that reads it; kNone keeps it to the end
  };
  struct PlannedNode {
    std::shared_ptr<const Runnable> runnable;
    std::vector<size_t> inputs, outputs;  // indices into values_; kNone for a constant or an absent input
    size_t preloads_end = 0;              // its entries in preloads_ end here
  };
  struct Storage {
    Buffer<char> memory;
    int64_t bytes = 0;
  };

  void share_buffers();
  void list_preloads(PlannedNode& node);

  std::shared_ptr<SessionRecord> session_;
  std::vector<Value> values_;
  std::vector<size_t> outputs_;
  std::vector<PlannedNode> nodes_;
  std::vector<Storage> buffers_;
  std::vector<const std::byte*>
      preloads_;  // an address in each cache line that a node needs before its weights
};

}  // namespace catlass
