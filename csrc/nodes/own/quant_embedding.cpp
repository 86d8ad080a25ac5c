#include "nodes/own/shared.h"

namespace catlass {
namespace {

class QuantEmbedding final : public Adapter {
 public:
  QuantEmbedding(const Node& node, const KernelChoice& choice)
      : kernel_(choice.create<EmbeddingKernel>()), table_(node, {1, 2, 3}, weight_view(node), *kernel_) {}

  bool prepack(size_t index) override { return table_.prepack(index); }

  void run(const Call& call) const override {
    const WeightPtr table = table_.get(call);
    EmbeddingArgs args = {.ids = call.input(0), .table = table.get()};
    const Shape shape = args.check();
    args.y = call.output(0, shape);
    if (shape.count() > 0) kernel_->run(args, call);
  }

  int64_t packed_bytes() const override { return table_.packed_bytes(); }

 private:
  std::unique_ptr<EmbeddingKernel> kernel_;
  WeightInput table_;
};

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
          .create = make_adapter<QuantEmbedding>,
          .infer = infer};
}

}  // namespace catlass
