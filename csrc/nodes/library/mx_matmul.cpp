#include "nodes/library/mx_matmul.h"

namespace catlass {
namespace {

ProductForm form_of(const Node& node) { return ProductForm(node, kFp8 + std::vector{DType::kFloat4E2M1}); }

Stack view(const char* name, const StackForm& form, const Tensor& codes, const Tensor& fine,
           const Tensor& coarse) {
  Stack stack(name, codes, form);
  stack.add_mx_scales(fine, coarse);
  return stack;
}

class MxMatmul final : public MxProduct {
 public:
  MxMatmul(const Node& node, const KernelChoice& choice)
      : MxProduct(node, choice.create<ProductKernel>()),
        y_type_(read_out_type(node, DType::kFloat32, kFloats)) {}

  void run(const Call& call) const override {
    PairedOperands operands = operands_of(call);
    multiply_into(call, operands, call.output(0, operands.y_shape()), y_type_);
  }

 private:
  DType y_type_;
};

// `bias` must outlast the result.
ProductArgs lower(const Call& call, PairedOperands& operands, void* y, DType y_type, FloatTable& bias) {
  bias = FloatTable::by_group("bias", call.input(MxProduct::kBias), operands.groups(), operands.n());
  return operands.lower(y, y_type,
                        [&](const Pair& pair, Product& product) { product.bias = bias.row(pair.group); });
}

std::vector<OutputRule> infer(const Node& node) {
  return one_rule(read_out_type(node, DType::kFloat32, kFloats),
                  product_extents(node, form_of(node), MxProduct::kGroupList));
}

}  // namespace

MxProduct::MxProduct(const Node& node, std::unique_ptr<ProductKernel> kernel)
    : ProductAdapter(std::move(kernel)), form_(form_of(node)) {
  add_right_input(node, {kB, kBScale, kBScale0}, std::bind_front(view, "b", form_.b));
}

PairedOperands MxProduct::operands_of(const Call& call) const {
  const Stack a = view("a", form_.a, call.input(kA), call.input(kAScale), call.input(kAScale0));
  return {a, right(call), form_, call.input(kGroupList)};
}

void MxProduct::multiply_into(const Call& call, PairedOperands& operands, void* y, DType y_type) const {
  FloatTable bias;
  run_and_report(lower(call, operands, y, y_type, bias), call);
}

bool MxProduct::multiply_chained(const Call& call, PairedOperands& operands, const Chain& chain) const {
  FloatTable bias;
  const ProductArgs args = lower(call, operands, nullptr, DType::kFloat32, bias);
  if (!kernel_->run_chain(args, chain, call)) return false;
  call.report(args.cost());
  return true;
}

OpDef mx_matmul_op() {
  return {.domain = kDomain,
          .type = "MxMatmul",
          .inputs = {{"a", kFp8 + kUint8},
                     {"b", kFp8 + kUint8},
                     {"a_scale", kUint8},
                     {"b_scale", kUint8},
                     {"bias", kFloats, true},
                     {"group_list", kInt64, true},
                     {"a_scale0", kFloat32, true},
                     {"b_scale0", kFloat32, true}},
          .outputs = {{"y", kFloats}},
          .attributes =
              with_product_attributes({{"a_type", ""}, {"b_type", ""}, {"m", -1}, {"group_list_type", 0}}),
          .adapter = factory_of<MxMatmul>,
          .infer = infer};
}

}  // namespace catlass
