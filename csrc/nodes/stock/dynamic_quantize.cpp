// DynamicQuantizeLinear, where several products share its codes.
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

class DynamicQuantize final : public KernelAdapter<QuantizeKernel> {
 public:
  DynamicQuantize(const Node&, const KernelChoice& choice) : KernelAdapter(choice) {}

  void run(const Call& call) const override {
    const Tensor x = call.input(0);
    void* codes = call.output(0, x.shape);
    void* scale = call.output(1, {});
    void* zero_point = call.output(2, {});
    kernel_->run(QuantizeArgs::dynamic(x, codes, scale, zero_point), call);
  }
};

}  // namespace

OpDef dynamic_quantize_op() {
  return {.domain = kOnnx,
          .type = "DynamicQuantizeLinear",
          .inputs = {{"x", kFloat32}},
          .outputs = {{"y", {DType::kUint8}}, {"y_scale", kFloat32}, {"y_zero_point", {DType::kUint8}}},
          .attributes = {},
          .adapter = factory_of<DynamicQuantize>,
          .first_version = 11,
          .last_version = 11};
}

}  // namespace catlass
