// What every node that looks up rows has in common.
#pragma once

#include "nodes/op_def.h"
#include "nodes/weight_input.h"

namespace catlass {

class EmbeddingAdapter final : public Adapter {
 public:
  // `fixed` holds what the attributes decide.
  EmbeddingAdapter(const Node& node, const KernelChoice& choice, size_t ids, WeightInput::Indices table,
                   WeightInput::View view, const EmbeddingArgs& fixed)
      : kernel_(choice.create<EmbeddingKernel>()),
        table_(node, table, std::move(view), *kernel_),
        ids_(ids),
        fixed_(fixed) {}

  bool prepack(size_t index) override { return table_.prepack(index); }
  int64_t packed_bytes() const override { return table_.packed_bytes(); }

  void run(const Call& call) const override {
    const WeightPtr table = table_.get(call);
    EmbeddingArgs args = fixed_;
    args.ids = call.input(ids_);
    args.table = table.get();
    const Shape shape = args.check();
    args.y = call.output(0, shape);
    if (shape.count() > 0) kernel_->run(args, call);
  }

 private:
  std::unique_ptr<EmbeddingKernel> kernel_;
  WeightInput table_;
  size_t ids_;
  EmbeddingArgs fixed_;
};

}  // namespace catlass
