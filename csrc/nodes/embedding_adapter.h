// What every node that looks up rows has in common.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

class EmbeddingAdapter final : public KernelAdapter<EmbeddingKernel, WeightsAdapter> {
 public:
  // `fixed` holds what the attributes decide.
  EmbeddingAdapter(const Node& node, const KernelChoice& choice, size_t ids, WeightInput::Indices table,
                   WeightInput::View view, const EmbeddingArgs& fixed)
      : KernelAdapter(choice), ids_(ids), fixed_(fixed) {
    add_weight(node, table, view, kernel_->packer());
  }

  void run(const Call& call) const override {
    const WeightPtr table = weights_[0].get(call);
    EmbeddingArgs args = fixed_;
    args.ids = call.input(ids_);
    args.table = table.get();
    const Shape shape = args.check();
    args.y = call.output(0, shape);
    if (shape.count() > 0) kernel_->run(args, call);
  }

 private:
  size_t ids_;
  EmbeddingArgs fixed_;
};

}  // namespace catlass
