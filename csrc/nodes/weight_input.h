// A weight that arrives as one to three inputs of a node, and is packed as early as it can be.
#pragma once

#include <array>
#include <functional>
#include <mutex>

#include "nodes/node.h"
#include "ops/weight.h"

namespace catlass {

class WeightInput {
 public:
  static constexpr size_t kAbsent = SIZE_MAX;
  using Indices = std::array<size_t, 3>;  // of the values, the scales and the zero points
  using View =
      std::function<WeightView(const Tensor& values, const Tensor& scales, const Tensor& zero_points)>;

  // Checks a constant weight at once.
  WeightInput(const Node& node, Indices indices, View view, const WeightPacker& packer);

  // Packing here, one weight at a time, lets onnxruntime drop each original before the next is read.
  bool prepack(size_t index);
  // Packs a constant on first use if prepack never came, and any other weight on every run.
  WeightPtr get(const Call& call) const;
  bool is_rotated_constant() const { return constant_view_.rotated(); }
  std::vector<std::span<const std::byte>> own_memory() const;
  int64_t packed_bytes() const { return packed_ ? packed_->bytes() : 0; }

 private:
  WeightPtr pack(const Call& call, Lifetime lifetime) const;

  Indices indices_;
  View view_;
  const WeightPacker& packer_;
  bool constant_ = true;
  WeightView constant_view_;
  mutable std::once_flag once_;
  mutable WeightPtr packed_;
};

}  // namespace catlass
