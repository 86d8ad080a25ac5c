#include "nodes/embedding_adapter.h"
#include "nodes/own/shared.h"

namespace catlass {
namespace {

std::unique_ptr<Adapter> create(const Node& node, const KernelChoice& choice) {
  return std::make_unique<EmbeddingAdapter>(node, choice, 0, WeightInput::Indices{1, 2, 3}, weight_view(node),
                                            EmbeddingArgs{});
}

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, 0);
  if (!extents) return {};
  extents->push_back({.size = node.integer("k")});
  return {{DType::kFloat32, *extents}};
}

}  // namespace

OpDef quant_embedding_op() {
  std::vector<Port> inputs = weight_ports("", false);
  inputs.insert(inputs.begin(), {"ids", {DType::kInt64, DType::kInt32}});
  return {.domain = kDomain,
          .type = "QuantEmbedding",
          .inputs = inputs,
          .outputs = {{"y", kFloat32}},
          .attributes = {{"k", int64_t{0}, true}, {"block_size", int64_t{32}}},
          .kernels = kernel_names<EmbeddingKernel>,
          .create = create,
          .infer = infer};
}

}  // namespace catlass
