#include "nodes/library/right_input.h"

namespace catlass {

constexpr int64_t kMostPackedMatrices = 4096;

RightInput::RightInput(const Node& node, std::vector<size_t> indices, View view, const ProductKernel& kernel,
                       bool packs)
    : indices_(std::move(indices)), view_(std::move(view)), kernel_(kernel), constant_(packs) {
  for (const size_t index : indices_) {
    constant_ &= !node.input(index) || node.input(index).constant;
    constants_.push_back(node.input(index));
  }
  if (constant_) view_(constants_);
}

bool RightInput::prepack(size_t index) {
  if (!constant_ || std::ranges::find(indices_, index) == indices_.end()) return false;
  std::call_once(once_, [&] { packed_ = make(constants_, true); });
  return packed_bytes_ > 0;
}

std::shared_ptr<const RightOperands> RightInput::get(const Call& call) const {
  const auto from_call = [&](bool pack) {
    std::vector<Tensor> tensors;
    for (const size_t index : indices_) tensors.push_back(call.input(index));
    return make(tensors, pack);
  };
  if (constant_) std::call_once(once_, [&] { packed_ = from_call(true); });
  return packed_bytes_ > 0 ? packed_ : from_call(false);
}

std::shared_ptr<RightOperands> RightInput::make(std::span<const Tensor> tensors, bool pack) const {
  const auto operands = std::make_shared<RightOperands>(view_(tensors));
  // Packing pads each matrix, which a large batch of small ones cannot afford.
  pack &= operands->stack.count() <= kMostPackedMatrices;
  for (int64_t index = 0; index < operands->stack.count(); ++index) {
    Operand& matrix = operands->matrices.emplace_back(operands->stack.matrix(index));
    if (pack && (matrix.packed = kernel_.pack(matrix))) packed_bytes_ += matrix.packed->bytes;
  }
  if (pack && packed_bytes_ > 0) operands->owned = nullptr;
  return operands;
}

}  // namespace catlass
