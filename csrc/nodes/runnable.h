// A node of an open session, with all that is needed to run it without onnxruntime.
#pragma once

#include <chrono>

#include "nodes/node.h"
#include "registry/record.h"

namespace catlass {

struct Runnable {
  struct Input {
    std::string name;      // empty if it is left out or constant
    StaticInput constant;  // no tensor once it has been packed
  };

  explicit Runnable(const Node& node) : outputs(node.outputs), output_types(node.output_types) {
    for (const StaticInput& input : node.inputs)
      inputs.push_back(input.constant ? Input{"", input} : Input{input.name, {}});
  }

  bool prepack(size_t index) {
    const bool packed = adapter->prepack(index);
    if (packed) inputs.at(index).constant = {};
    record->packed_bytes = adapter->packed_bytes();
    return packed;
  }

  void run(const Call& call) const {
    if (!record) return adapter->run(call);
    const auto start = std::chrono::steady_clock::now();
    adapter->run(call);
    const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
    record->nanoseconds.fetch_add(taken.count(), std::memory_order_relaxed);
    record->runs.fetch_add(1, std::memory_order_relaxed);
  }

  std::string label;
  std::shared_ptr<Adapter> adapter;  // null for a node that a step plan cannot run
  std::vector<Input> inputs;
  std::vector<std::string> outputs;
  std::vector<DType> output_types;
  NodeRecord* record = nullptr;  // null for glue
  int threads = 1;
};

}  // namespace catlass
