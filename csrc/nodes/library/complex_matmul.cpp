#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kARe, kAIm, kBRe, kBIm };

class ComplexMatmul final : public ProductAdapter {
 public:
  ComplexMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice.create<ComplexKernel>()), form_(node) {
    for (const size_t index : {kBRe, kBIm}) {
      add_right_input(node, {index}, [this, index](const Tensor& b, auto...) {
        return matrix(index == kBRe ? "b_real" : "b_imag", b, form_.b);
      });
    }
  }

  void run(const Call& call) const override {
    require_shape("a_imag", call.input(kAIm), {call.input(kARe).shape});
    const Stack real = matrix("a_real", call.input(kARe), form_.a),
                imaginary = matrix("a_imag", call.input(kAIm), form_.a);
    const std::shared_ptr<const RightOperands> b[] = {right(call, 0), right(call, 1)};
    const Shape shape = Pairing(real, b[0]->stack, {}, BatchLayout::kNormal).y_shape;
    if (Pairing(real, b[1]->stack, {}, BatchLayout::kNormal).y_shape != shape)
      fail("b_real and b_imag differ in shape");
    ProductArgs args;
    args.y_type = DType::kFloat32;
    for (const size_t part : {0, 1}) {
      Product product;
      product.term = {real.first, &b[part]->matrices[0]};
      product.second = {imaginary.first, &b[1 - part]->matrices[0]};
      product.second.a.negated = part == 0;
      product.y = call.output(part, shape);
      product.ldy = shape[1];
      args.add(product);
    }
    run_and_report(args, call);
  }

 private:
  static Stack matrix(const char* name, const Tensor& tensor, const StackForm& form) {
    const Stack stack(name, tensor, form);
    stack.require_matrix();
    return stack;
  }

  ProductForm form_;
};

std::vector<OutputRule> infer(const Node& node) {
  if (node.input(kARe).shape.rank() != 2 || node.input(kBRe).shape.rank() != 2) return {};
  const OutputRule rule = {DType::kFloat32, {{kARe, node.flag("trans_a")}, {kBRe, !node.flag("trans_b")}}};
  return {rule, rule};
}

}  // namespace

OpDef complex_matmul_op() {
  const std::vector<DType> half = {DType::kFloat16};
  return {.domain = kDomain,
          .type = "ComplexMatmul",
          .inputs = {{"a_real", half}, {"a_imag", half}, {"b_real", half}, {"b_imag", half}},
          .outputs = {{"y_real", kFloat32}, {"y_imag", kFloat32}},
          .attributes = {{"trans_a", 0}, {"trans_b", 0}, {"variant", "auto"}},
          .adapter = {kernel_names<ComplexKernel>, make_adapter<ComplexMatmul>},
          .infer = infer};
}

}  // namespace catlass
