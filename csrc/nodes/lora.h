// Unmerged LoRAs: a QuantLinear adds (x * down^T) * up^T to the rows of each request that has one.
//
// LoRAs are no inputs of the graph, so that steps without them, other back ends and users' kernels stay as
// they are. The engine selects them on the thread that runs the step, where all nodes start.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "cpu/block/panels.h"
#include "nodes/lora_span.h"
#include "ops/linear.h"
#include "registry/options.h"

namespace catlass {

// Stands for a node's name. A step leaves the CPU's caches cold, where comparing strings would be slow.
struct LoraKey {
  explicit LoraKey(const std::string& node_name) : hash(std::hash<std::string>()(node_name)) {}
  auto operator<=>(const LoraKey&) const = default;

  size_t hash;
};

// One adapter's updates of a model's nodes. It must not change once a step has used it.
class Lora {
 public:
  // The update of one of a node's weights uses the rows of `down` from `first_rank` on.
  struct GivenPart {
    int64_t first_rank;
    Tensor up;  // floats [N, rank], or none if the weight has no update
  };

  explicit Lora(const Options& options);
  // `down` is floats [ranks, k], or 8-bit codes in blocks of 32 with their scales.
  void add(LoraKey node, int64_t k, const Tensor& down, const Tensor& down_scales,
           std::span<const GivenPart> parts);

 private:
  friend class LoraTerm;

  struct Part {
    int64_t first_rank = 0;
    std::unique_ptr<const cpu::Panels> up;
  };
  struct Update {
    WeightPtr down;
    std::array<Part, LinearArgs::kMostParts> parts;
  };

  const Update* find(LoraKey node) const;

  const cpu::Tiles& tiles_;
  const std::unique_ptr<LinearKernel> kernel_;
  std::vector<LoraKey> nodes_;   // sorted
  std::vector<Update> updates_;  // of each of those
};

// The spans cover the steps that this thread runs, until the next call. They must last as long.
void select_loras(std::span<const LoraSpan> spans);
std::span<const LoraSpan> selected_loras();

// What the selected LoRAs add to one run of a node.
class LoraTerm final : public LinearTerm {
 public:
  // Multiplies by `down`. Each block of the node's own product then multiplies by its columns of `up`.
  LoraTerm(LoraKey node, const Tensor& x, Compute compute, const Executor& executor);

  bool empty() const { return groups_.empty(); }
  void add(size_t part, Range rows, Range columns, float* sums, int64_t stride) const override;

 private:
  struct Group {
    const Lora& lora;
    const Lora::Update& update;
    Range rows;
    int64_t first_low;  // where its rows of x * down^T start in low_
  };

  void multiply_down(const Tensor& x, Compute compute, const Executor& executor) const;

  std::vector<Group> groups_;
  Buffer<float> low_;
};

}  // namespace catlass
