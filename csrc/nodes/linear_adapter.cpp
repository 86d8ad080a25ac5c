#include "nodes/linear_adapter.h"

namespace catlass {

bool LinearAdapter::prepack(size_t index) {
  // Two weights may share an input, which must stay until both have been packed.
  return std::ranges::count_if(weights_, [&](WeightInput& weight) { return weight.prepack(index); }) > 0;
}

std::vector<std::span<const std::byte>> LinearAdapter::own_memory() const {
  std::vector parts = {memory_of(*this), memory_of(*kernel_)};
  for (const WeightInput& weight : weights_)
    std::ranges::copy(weight.own_memory(), std::back_inserter(parts));
  return parts;
}

int64_t LinearAdapter::packed_bytes() const {
  int64_t bytes = 0;
  for (const WeightInput& weight : weights_) bytes += weight.packed_bytes();
  return bytes;
}

const char* LinearAdapter::compute() const {
  const bool rotates =
      fixed_.compute != Compute::kFp32 && std::ranges::any_of(weights_, &WeightInput::is_rotated_constant);
  return rotates ? "int8_rotated" : kComputeNames[static_cast<int>(fixed_.compute)];
}

void LinearAdapter::multiply(const Call& call, const Tensor& x, const Tensor& bias,
                             const Tensor& residual) const {
  WeightPtr parts[kMaxWeights];
  for (size_t part = 0; part < weights_.size(); ++part) parts[part] = weights_[part].get(call);
  LinearArgs args = fixed_;
  args.x = x;
  args.parts = {parts, weights_.size()};
  args.bias = bias;
  args.residual = residual;
  const Shape shape = args.check();
  args.y = call.output(0, shape);
  if (shape.count() > 0) kernel_->run(args, call);
  call.report(args.cost());
}

}  // namespace catlass
