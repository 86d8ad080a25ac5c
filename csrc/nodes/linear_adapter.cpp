#include "nodes/linear_adapter.h"

#include "cpu/block/rounded_weight.h"
#include "cpu/isa.h"

namespace catlass {

void LinearAdapter::add_weight(const Node& node, WeightInput::Indices indices, const WeightInput::View& view,
                               Packer pack) {
  WeightsAdapter::add_weight(node, indices, view, pack ? pack : kernel_->packer());
  const auto& constants = weights_.back().constants();
  has_rotated_constant_ |= constants && std::apply(view, *constants).rotated();
}

void LinearAdapter::add_float_weight(const Node& node, const KernelChoice& choice, size_t input,
                                     const std::function<WeightView(const Tensor&)>& view) {
  const auto view_first = [view](const Tensor& floats, const Tensor&, const Tensor&) { return view(floats); };
  precision_ = node.precision;
  if (node.precision == Precision::kStored) return add_weight(node, {input}, view_first);
  const cpu::Tiles& tiles = cpu::tiles_for(choice.options.isa);
  const bool rounds_activations = choice.options.compute != Compute::kFp32;
  const bool is_paired = node.precision == Precision::kBf16 && rounds_activations && tiles.pairs;
  add_weight(node, {input}, view_first, [=, this, &tiles](const WeightView& floats, Lifetime lifetime) {
    WeightView rounded = cpu::round_weight(floats, *precision_, tiles);
    rounded.paired = is_paired;
    return kernel_->pack(rounded, lifetime);
  });
  has_rotated_constant_ = node.precision != Precision::kBf16;
  if (is_paired) fixed_.compute = Compute::kBf16;
  if (has_rotated_constant_ && rounds_activations) fixed_.compute = Compute::kInt8;
}

std::vector<std::span<const std::byte>> LinearAdapter::own_memory() const {
  std::vector parts = WeightsAdapter::own_memory();
  parts.insert(parts.end(), {memory_of(*this), memory_of(*kernel_)});
  return parts;
}

const char* LinearAdapter::compute() const {
  if (fixed_.compute == Compute::kBf16) return "bf16";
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
