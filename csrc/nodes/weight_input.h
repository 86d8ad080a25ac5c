// The inputs of a node that make up a weight, which is packed as early as it can be.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "nodes/node.h"
#include "ops/weight.h"

namespace catlass {

class WeightInput {
 public:
  // The index of an input that the op does not have.
  static constexpr size_t kAbsent = SIZE_MAX;
  // The inputs with a weight's values, its scales, and its zero points or other extra data.
  using Tensors = std::array<Tensor, 3>;
  struct Indices {
    size_t values;
    size_t scales = kAbsent;
    size_t extra = kAbsent;

    Tensors read(const auto& node_or_call) const {
      return {node_or_call.input(values), node_or_call.input(scales), node_or_call.input(extra)};
    }
  };
  using Pack = std::function<WeightPtr(const Tensors&, Lifetime)>;
  using View =
      std::function<WeightView(const Tensor& values, const Tensor& scales, const Tensor& zero_points)>;

  WeightInput(const Node& node, Indices indices, Pack pack);

  bool reads(size_t index) const {
    return index == indices_.values || index == indices_.scales || index == indices_.extra;
  }
  // Packs a constant now, so that onnxruntime can drop the original before it reads the next weight.
  // Returns whether the original may go.
  bool prepack();
  // Packs a constant on first use if `prepack` never came. A weight that is not constant, or that the kernel
  // reads as it is stored, is prepared anew for each run.
  WeightPtr get(const Call& call) const;
  const PackedWeight* packed() const { return packed_.get(); }
  // Empty unless all the inputs are constant. Their data is valid until they are packed.
  const std::optional<Tensors>& constants() const { return constants_; }

 private:
  void pack_once(const auto& read) const;

  Indices indices_;
  Pack pack_;
  std::optional<Tensors> constants_;
  mutable std::once_flag once_;
  mutable WeightPtr packed_;
};

// The base of every adapter that has weights.
class WeightsAdapter : public Adapter {
 public:
  bool prepack(size_t index) override;
  std::vector<std::span<const std::byte>> own_memory() const override;
  int64_t packed_bytes() const override;

 protected:
  // Adds the weight pack(view(values, scales, extra), lifetime).
  void add_weight(const Node& node, WeightInput::Indices indices, auto view, auto pack) {
    weights_.emplace_back(node, indices, [=](const WeightInput::Tensors& tensors, Lifetime lifetime) {
      return pack(std::apply(view, tensors), lifetime);
    });
    // Viewing checks the tensors, so a wrong constant fails while the session is being made.
    if (const auto& constants = weights_.back().constants()) std::apply(view, *constants);
  }

  std::deque<WeightInput> weights_;
};

}  // namespace catlass
