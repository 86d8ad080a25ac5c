#include "nodes/weight_input.h"

namespace catlass {

WeightInput::WeightInput(const Node& node, Indices indices, Pack pack)
    : indices_(indices), pack_(std::move(pack)) {
  const auto is_constant = [&](size_t index) { return !node.input(index) || node.input(index).constant; };
  if (is_constant(indices.values) && is_constant(indices.scales) && is_constant(indices.extra))
    constants_ = indices.read(node);
}

void WeightInput::pack_once(const auto& read) const {
  if (!constants_) return;
  std::call_once(once_, [&] {
    const WeightPtr weight = pack_(read(), Lifetime::kConstant);
    if (weight->bytes() > 0) packed_ = weight;
  });
}

bool WeightInput::prepack() {
  pack_once([&] { return *constants_; });
  return packed_ != nullptr;
}

WeightPtr WeightInput::get(const Call& call) const {
  pack_once([&] { return indices_.read(call); });
  return packed_ ? packed_ : pack_(indices_.read(call), Lifetime::kOneRun);
}

bool WeightsAdapter::prepack(size_t index) {
  // Several weights may share an input, which can go only if all of them are packed.
  bool is_read = false;
  bool all_packed = true;
  for (WeightInput& weight : weights_) {
    if (!weight.reads(index)) continue;
    is_read = true;
    all_packed &= weight.prepack();
  }
  return is_read && all_packed;
}

std::vector<std::span<const std::byte>> WeightsAdapter::own_memory() const {
  std::vector<std::span<const std::byte>> parts;
  for (const WeightInput& weight : weights_) {
    if (weight.packed()) parts.insert(parts.end(), {memory_of(weight), memory_of(*weight.packed())});
  }
  return parts;
}

int64_t WeightsAdapter::packed_bytes() const {
  int64_t bytes = 0;
  for (const WeightInput& weight : weights_) bytes += weight.packed() ? weight.packed()->bytes() : 0;
  return bytes;
}

}  // namespace catlass
