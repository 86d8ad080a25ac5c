#include "nodes/library/library.h"

namespace catlass {
namespace {

class SwiGlu final : public KernelAdapter<GateKernel> {
 public:
  SwiGlu(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), y_type_(read_out_type(node, DType::kBfloat16, kFloats)) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0);
    if (x.shape.rank() == 0 || x.shape[-1] % 2)
      fail("x has shape ", x.shape, ", but needs an even last axis");
    const int64_t half = x.shape[-1] / 2;
    void* y = call.output(0, x.shape.with(-1, half));
    if (x.shape.count() == 0) return;
    kernel_->run({x.data, advance(x.data, x.dtype, half), x.dtype, x.shape.rows(), half, 2 * half,
                  Activation::kSilu, y, y_type_},
                 call);
  }

 private:
  DType y_type_;
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = extents_of(node, 0);
  if (extents) extents->back() = extents->back().in_runs(node, 2);
  return one_rule(read_out_type(node, DType::kBfloat16, kFloats), extents);
}

}  // namespace

OpDef swi_glu_op() {
  return {.domain = kDomain,
          .type = "SwiGlu",
          .inputs = {{"x", kFloats}},
          .outputs = {{"y", kFloats}},
          .attributes = {{"out_dtype", 0}},
          .adapter = factory_of<SwiGlu>,
          .infer = infer};
}

}  // namespace catlass
