#pragma once

#include <memory>

#include "nodes/node.h"

namespace catlass {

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
  std::optional<Precision> precision() const override { return adapters[0]->precision(); }

  std::vector<std::unique_ptr<Adapter>> adapters;
};

}  // namespace catlass
