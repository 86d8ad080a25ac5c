#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kAScale, kBScale, kBias, kGroupList };
// A's modes are called none, tensor, token and group; B's none, tensor, channel and block.
enum class Mode { kNone, kTensor, kLine, kBlock };

const std::vector<DType> kOutputs = {DType::kFloat32, DType::kFloat16, DType::kBfloat16, DType::kInt8,
                                     DType::kInt32};

ProductForm form_of(const Node& node) { return ProductForm(node, {DType::kInt8, DType::kInt4}); }

class QuantMatmul final : public ProductAdapter {
 public:
  QuantMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        form_(form_of(node)),
        y_type_(read_out_type(node, DType::kFloat16, kOutputs)),
        a_mode_(static_cast<Mode>(node.choice("a_mode", std::array{"none", "tensor", "token", "group"}))),
        b_mode_(static_cast<Mode>(node.choice("b_mode", std::array{"none", "tensor", "channel", "block"}))),
        block_(a_mode_ == Mode::kBlock ? node.integer("block") : 0),
        is_fp8_(node.input(kA).dtype == DType::kFloat8E4M3) {
    const bool sliced = form_.groups_along_k && node.input(kGroupList);
    if (a_mode_ == Mode::kNone && node.input(kAScale)) fail("there is an a_scale, but a_mode is none");
    if (b_mode_ == Mode::kNone && node.input(kBScale)) fail("there is a b_scale, but b_mode is none");
    if ((a_mode_ == Mode::kBlock) != (b_mode_ == Mode::kBlock))
      fail("a_mode=group and b_mode=block go together");
    if (a_mode_ == Mode::kBlock && (block_ < 32 || block_ % 32 || block_ > kMaxMatrixSide))
      fail("attribute block is ", block_, ", but must be a positive multiple of 32");
    if (block_ && sliced) fail("scales by block cannot go with group_axis=k");
    if (y_type_ == DType::kInt32 && (node.input(kAScale) || node.input(kBScale) || node.input(kBias)))
      fail("an int32 output takes neither scales nor a bias");
    if (y_type_ == DType::kInt32) block_ = 0;
    if (is_fp8_ != (node.input(kB).dtype == DType::kFloat8E4M3))
      fail("a is ", node.input(kA).dtype, " and b ", node.input(kB).dtype, ", but fp8 goes only with fp8");
    if (is_fp8_ && (block_ || y_type_ == DType::kInt32))
      fail("fp8 takes neither scales by block nor an int32 output");
    add_right_input(node, {kB}, [this](const Tensor& b, auto...) { return Stack("b", b, form_.b); }, !sliced);
  }

  const char* compute() const override { return is_fp8_ ? "fp8" : "int8"; }

  void run(const Call& call) const override {
    const Stack a("a", call.input(kA), form_.a);
    const auto b = right(call);
    a.require_matrix();
    if (!call.input(kGroupList)) b->stack.require_matrix();
    PairedOperands operands(a, b, form_, call.input(kGroupList));
    const int64_t n = operands.n(), blocks = block_ ? ceil_div(operands.k(), block_) : 1;
    const FloatTable a_scale = read_a_scale(call.input(kAScale), operands, blocks);
    const FloatTable b_scale = read_b_scale(call.input(kBScale), operands, blocks);
    const auto bias = FloatTable::by_group("bias", call.input(kBias), operands.groups(), n);
    const auto complete = [&](const Pair& pair, Product& product) {
      product.a_scale = a_scale.row(pair.group, pair.rows.begin * blocks);
      product.b_scale = b_scale.row(pair.group);
      product.bias = bias.row(pair.group);
    };
    ProductArgs args = operands.lower(call.output(0, operands.y_shape()), y_type_, complete);
    args.scale_block = block_;
    run_and_report(args, call);
  }

 private:
  FloatTable read_a_scale(const Tensor& scale, const PairedOperands& operands, int64_t blocks) const {
    const int64_t m = operands.m();
    if (a_mode_ == Mode::kLine)
      return FloatTable::by_group("a_scale", scale, operands.along_k() ? operands.groups() : -1, m);
    require_shape("a_scale", scale, {a_mode_ == Mode::kBlock ? Shape{m, blocks} : Shape{1}});
    return a_mode_ == Mode::kBlock ? FloatTable(scale) : FloatTable(scale, m, m);
  }

  // [groups or 1, blocks of K, N].
  FloatTable read_b_scale(const Tensor& scale, const PairedOperands& operands, int64_t blocks) const {
    const int64_t n = operands.n(), groups = operands.groups();
    if (b_mode_ == Mode::kLine) return FloatTable::by_group("b_scale", scale, groups, n);
    if (!block_) {
      require_shape("b_scale", scale, {{1}});
      return FloatTable(scale, n, n);
    }
    const int64_t across = ceil_div(n, block_);
    const bool by_group = groups >= 0 && scale.shape.rank() == 3;
    require_shape("b_scale", scale, {by_group ? Shape{groups, blocks, across} : Shape{blocks, across}});
    FloatTable table(scale, block_, n);
    table.group_stride = by_group ? blocks * n : 0;
    return table;
  }

  ProductForm form_;
  DType y_type_;
  Mode a_mode_, b_mode_;
  int64_t block_;
  bool is_fp8_;
};

std::vector<OutputRule> infer(const Node& node) {
  return one_rule(read_out_type(node, DType::kFloat16, kOutputs),
                  product_extents(node, form_of(node), kGroupList));
}

}  // namespace

OpDef quant_matmul_op() {
  const std::vector<DType> codes = {DType::kInt8, DType::kUint8, DType::kFloat8E4M3};
  return {.domain = kDomain,
          .type = "QuantMatmul",
          .inputs = {{"a", codes},
                     {"b", codes},
                     {"a_scale", kFloats, true},
                     {"b_scale", kFloats + std::vector{DType::kUint64}, true},
                     {"bias", kFloat32, true},
                     {"group_list", kInt64, true}},
          .outputs = {{"y", kOutputs}},
          .attributes = with_product_attributes({{"a_mode", "none"},
                                                 {"b_mode", "none"},
                                                 {"block", 128},
                                                 {"a_type", ""},
                                                 {"b_type", ""},
                                                 {"m", -1},
                                                 {"group_axis", "m"},
                                                 {"group_list_type", 0}}),
          .adapter = factory_of<QuantMatmul>,
          .infer = infer};
}

}  // namespace catlass
