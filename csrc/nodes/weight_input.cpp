#include "nodes/weight_input.h"

namespace catlass {

WeightInput::WeightInput(const Node& node, Indices indices, View view, const WeightPacker& packer)
    : indices_(indices), view_(std::move(view)), packer_(packer) {
  for (const size_t index : indices) constant_ &= !node.input(index) || node.input(index).constant;
  if (constant_)
    constant_view_ = view_(node.input(indices[0]), node.input(indices[1]), node.input(indices[2]));
}

bool WeightInput::prepack(size_t index) {
  if (!constant_ || std::find(indices_.begin(), indices_.end(), index) == indices_.end()) return false;
  std::call_once(once_, [&] { packed_ = packer_.pack(constant_view_, Lifetime::kConstant); });
  return packed_->bytes() > 0;
}

WeightPtr WeightInput::get(const Call& call) const {
  if (!constant_) return pack(call, Lifetime::kOneRun);
  std::call_once(once_, [&] { packed_ = pack(call, Lifetime::kConstant); });
  return packed_;
}

std::vector<std::span<const std::byte>> WeightInput::own_memory() const {
  if (!packed_) return {};
  return {memory_of(*this), memory_of(*packed_)};
}

WeightPtr WeightInput::pack(const Call& call, Lifetime lifetime) const {
  return packer_.pack(view_(call.input(indices_[0]), call.input(indices_[1]), call.input(indices_[2])),
                      lifetime);
}

}  // namespace catlass
