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
  const std::vector<Port> ids = {{"ids", {DType::kInt64, DType::kInt32}}};
  return {.domain = kDomain,
          .type = "QuantEmbedding",
          .inputs = ids + weight_ports("", false),
          .outputs = {{"y", kFloat32}},
          .attributes = {{"k", 0, true}, {"block_size", 32}},
          .adapter = {kernel_names<EmbeddingKernel>, create},
          .infer = infer};
}

}  // namespace catlass
