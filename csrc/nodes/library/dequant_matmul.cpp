#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kScale, kOffset };

class DequantMatmul final : public ProductAdapter {
 public:
  DequantMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        form_(node),
        y_type_(read_out_type(node, DType::kFloat16, kFloats)),
        rounding_(is_float(node.input(kA).dtype) ? node.input(kA).dtype : DType::kFloat16) {
    add_right_input(node, {kB, kScale, kOffset}, std::bind_front(&DequantMatmul::view, this));
  }

  void run(const Call& call) const override {
    const Stack a("a", call.input(kA), form_.a);
    a.require_matrix();
    PairedOperands operands(a, right(call), form_, {});
    void* y = call.output(0, operands.y_shape());
    run_and_report(operands.lower(y, y_type_, [](const Pair&, Product&) {}), call);
  }

 private:
  RightOperands view(const Tensor& codes, const Tensor& scale, const Tensor& offset) const {
    static constexpr float kZero = 0, kOne = 1;
    RightOperands b(Stack("b", codes, form_.b));
    b.stack.require_matrix();
    // Every fp8 value is exact in the wider types.
    if (codes.dtype != DType::kInt8 && !scale && !offset) return b;
    const int64_t n = b.stack.first.lines;
    const auto tables = std::make_shared<std::pair<FloatTable, FloatTable>>(
        FloatTable::spread("scale", scale ? scale : Tensor{DType::kFloat32, {1}, &kOne}, n),
        FloatTable::spread("offset", offset ? offset : Tensor{DType::kFloat32, {1}, &kZero}, n));
    b.stack.first.factors = tables->first.row();
    b.stack.first.offsets = tables->second.row();
    b.stack.first.rounding = rounding_;
    b.owned = tables;
    return b;
  }

  ProductForm form_;
  DType y_type_;
  DType rounding_;
};

std::vector<OutputRule> infer(const Node& node) {
  return one_rule(read_out_type(node, DType::kFloat16, kFloats),
                  product_extents(node, ProductForm(node), -1));
}

}  // namespace

OpDef dequant_matmul_op() {
  return {.domain = kDomain,
          .type = "DequantMatmul",
          .inputs = {{"a", kFloats + kFp8},
                     {"b", std::vector{DType::kInt8} + kFp8},
                     {"scale", kFloats, true},
                     {"offset", kFloats, true}},
          .outputs = {{"y", kFloats}},
          .attributes = with_product_attributes({}),
          .adapter = factory_of<DequantMatmul>,
          .infer = infer};
}

}  // namespace catlass
