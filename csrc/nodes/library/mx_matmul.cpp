#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kAScale, kBScale, kBias, kGroupList, kAScale0, kBScale0 };

ProductForm form_of(const Node& node) { return ProductForm(node, kFp8 + std::vector{DType::kFloat4E2M1}); }

Stack view(const char* name, std::span<const Tensor> codes_and_scales, const StackForm& form) {
  Stack stack(name, codes_and_scales[0], form);
  stack.add_mx_scales(codes_and_scales[1], codes_and_scales[2]);
  return stack;
}

class MxMatmul final : public ProductAdapter {
 public:
  MxMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice.create<ProductKernel>()),
        form_(form_of(node)),
        y_type_(read_out_type(node, DType::kFloat32, kFloats)) {
    add_right_input(node, {kB, kBScale, kBScale0},
                    [this](std::span<const Tensor> b) { return RightOperands{view("b", b, form_.b)}; });
  }

  void run(const Call& call) const override {
    const Tensor a[] = {call.input(kA), call.input(kAScale), call.input(kAScale0)};
    PairedOperands operands(view("a", a, form_.a), right(call), form_, call.input(kGroupList));
    const auto bias = FloatTable::by_group("bias", call.input(kBias), operands.groups(), operands.n());
    multiply(call, operands.lower(
                       call.output(0, operands.y_shape()), y_type_,
                       [&](const Pair& pair, Product& product) { product.bias = bias.row(pair.group); }));
  }

 private:
  ProductForm form_;
  DType y_type_;
};

std::vector<OutputRule> infer(const Node& node) {
  return one_rule(read_out_type(node, DType::kFloat32, kFloats),
                  product_extents(node, form_of(node), kGroupList));
}

}  // namespace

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
          .attributes = with_product_attributes(
              {{"a_type", ""}, {"b_type", ""}, {"m", int64_t{-1}}, {"group_list_type", int64_t{0}}}),
          .kernels = kernel_names<ProductKernel>,
          .create = make_adapter<MxMatmul>,
          .infer = infer};
}

}  // namespace catlass
