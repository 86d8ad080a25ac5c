// The right operands of a node: viewed on every run, or packed once if their inputs are constants.
#pragma once

#include <functional>
#include <mutex>

#include "nodes/library/library.h"
#include "ops/stack.h"

namespace catlass {

struct RightOperands {
  Stack stack;
  std::vector<Operand> matrices = {};  // filled in from the stack
  std::shared_ptr<void> owned = {};    // whatever else the stack points into
};

class RightInput {
 public:
  // Gets the tensors of `indices`, in their order.
  using View = std::function<RightOperands(std::span<const Tensor>)>;

  // Checks constants at once. Without `packs`, they are read as they are stored.
  RightInput(const Node& node, std::vector<size_t> indices, View view, const ProductKernel& kernel,
             bool packs = true);

  bool prepack(size_t index);
  std::shared_ptr<const RightOperands> get(const Call& call) const;
  int64_t packed_bytes() const { return packed_bytes_; }

 private:
  std::shared_ptr<RightOperands> make(std::span<const Tensor> tensors, bool pack) const;

  std::vector<size_t> indices_;
  View view_;
  const ProductKernel& kernel_;
  bool constant_;
  std::vector<Tensor> constants_;  // valid until they are packed
  mutable std::once_flag once_;
  mutable std::shared_ptr<const RightOperands> packed_;
  mutable int64_t packed_bytes_ = 0;
};

}  // namespace catlass
