#include "core/buffer.h"
#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kBias, kC, kGroupList, kOutScale };

const std::vector<DType> kOutputs = {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kInt8};

bool writes_nz(const Node& node) { return node.choice("y_format", std::span(kMatrixFormatNames).first(2)); }

class Matmul final : public ProductAdapter {
 public:
  Matmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        form_(node),
        y_type_(read_out_type(node, node.input(kA).dtype, kOutputs)),
        activation_(static_cast<Activation>(node.choice("activation", kActivationNames))),
        hf32_(static_cast<Hf32>(node.choice("hf32", std::array{"off", "even", "away"}))),
        alpha_(node.real("alpha")),
        beta_(node.real("beta")),
        slope_(node.real("slope")),
        mover_(writes_nz(node) ? choice.helper<MoveKernel>() : nullptr) {
    require_same_type(node, {kA, kB});
    for (const size_t index : {kBias, kC}) {
      if (node.input(index).dtype != DType::kFloat32) require_same_type(node, {kA, index});
    }
    if (mover_ && form_.a.batch_layout != BatchLayout::kNormal) fail("y_format=nz needs batch_layout=normal");
    if (node.input(kA).dtype != DType::kFloat32) hf32_ = Hf32::kOff;
    const bool sliced = form_.groups_along_k && node.input(kGroupList);
    add_right_input(node, {kB}, [this](const Tensor& b, auto...) { return view("b", b, form_.b); }, !sliced);
  }

  void run(const Call& call) const override {
    PairedOperands operands(view("a", call.input(kA), form_.a), right(call), form_, call.input(kGroupList));
    const Tensor c = call.input(kC);
    require_shape("c", c, {operands.y_shape()});
    const auto bias = FloatTable::by_group("bias", call.input(kBias), operands.groups(), operands.n());
    const auto out_scale = FloatTable::spread("out_scale", call.input(kOutScale), operands.n());
    const Buffer<char> plain(mover_ ? checked_product(operands.y_shape().count(), size_of(y_type_)) : 0);
    void* y = mover_ ? plain.data() : call.output(0, operands.y_shape());
    ProductArgs args = operands.lower(y, y_type_, [&](const Pair& pair, Product& product) {
      product.alpha = alpha_;
      product.beta = beta_;
      product.c = c ? advance(c.data, c.dtype, pair.y_start) : nullptr;
      product.bias = bias.row(pair.group);
      product.out_scale = out_scale.row();
    });
    args.c_type = c.dtype;
    args.activation = activation_;
    args.slope = slope_;
    run_and_report(args, call);
    if (!mover_) return;
    const TiledLayout layout(Layout::kNz, operands.y_shape(), bits_of(y_type_));
    mover_->run(layout.to_tiled(y, call.output(0, layout.tiled)), call);
  }

 private:
  Stack view(const char* name, const Tensor& tensor, const StackForm& form) const {
    Stack stack(name, tensor, form);
    stack.first.hf32 = hf32_;
    return stack;
  }

  ProductForm form_;
  DType y_type_;
  Activation activation_;
  Hf32 hf32_;
  float alpha_, beta_, slope_;
  std::unique_ptr<MoveKernel> mover_;
};

std::vector<OutputRule> infer(const Node& node) {
  auto extents = product_extents(node, ProductForm(node), kGroupList);
  if (!extents) return {};
  const DType type = read_out_type(node, node.input(kA).dtype, kOutputs);
  if (writes_nz(node)) {
    const int64_t run = nz_run(Layout::kNz, bits_of(type));
    const Extent rows = extents->end()[-2], columns = extents->back();
    extents->resize(extents->size() - 2);
    extents->insert(
        extents->end(),
        {columns.in_runs(node, run), rows.in_runs(node, kNzRows), {.size = kNzRows}, {.size = run}});
  }
  return {{type, *extents}};
}

}  // namespace

OpDef matmul_op() {
  return {.domain = kDomain,
          .type = "Matmul",
          .inputs = {{"a", kFloats},
                     {"b", kFloats},
                     {"bias", kFloats, true},
                     {"c", kFloats, true},
                     {"group_list", kInt64, true},
                     {"out_scale", {DType::kFloat32, DType::kUint64}, true}},
          .outputs = {{"y", kOutputs}},
          .attributes = with_product_attributes({{"alpha", 1.0f},
                                                 {"beta", 1.0f},
                                                 {"activation", "none"},
                                                 {"slope", 0.1f},
                                                 {"hf32", "off"},
                                                 {"y_format", "nd"},
                                                 {"batch_layout", "normal"},
                                                 {"extent", Integers{}},
                                                 {"group_axis", "m"},
                                                 {"group_list_type", 0}}),
          .adapter = factory_of<Matmul>,
          .infer = infer};
}

}  // namespace catlass
