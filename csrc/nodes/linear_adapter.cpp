#include "nodes/linear_adapter.h"

namespace catlass {

void LinearAdapter::add_weight(const Node& node, WeightInput::Indices indices, const WeightInput::View& view,
                               Packer pack) {
  WeightsAdapter::add_weight(node, indices, view, pack ? pack : kernel_->packer());
  const auto& constants = weights_.back().constants();
  has_rotated_constant_ |= constants && std::apply(view, *constants).rotated();
}

std::vector<std::span<const std::byte>> LinearAdapter::own_memory() const {
  std::vector parts = WeightsAdapter::own_memory();
  parts.insert(parts.end(), {memory_of(*this), memory_of(*kernel_)});
  return parts;
}

const char* LinearAdapter::compute() const {
  const bool rotates = fixed_.compute != Compute::kFp32 && has_rotated_constant_;
  return rotates ? "int8_rotated" : kComputeNames[static_cast<int>(fixed_.compute)];
}

void LinearAdapter::multiply(const Call& call, const Tensor& x, const Tensor& bias, const Tensor& residual,
                             const LinearTerm* term) const {
  WeightPtr parts[LinearArgs::kMostParts];
  for (size_t part = 0; part < weights_.size(); ++part) parts[part] = weights_[part].get(call);
  LinearArgs args = fixed_;
  args.x = x;
  args.parts = {parts, weights_.size()};
  args.bias = bias;
  args.residual = residual;
  args.term = term;
  const Shape shape = args.check();
  args.y = call.output(0, shape);
  if (shape.count() > 0) kernel_->run(args, call);
  call.report(args.cost());
}

}  // namespace catlass
