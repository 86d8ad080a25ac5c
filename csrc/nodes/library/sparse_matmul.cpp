// The weight is made dense to be checked. A kernel that packs it compresses it again, in its own layout.
#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kValues, kIndex, kBias };

constexpr int64_t kIndexRun = 8;

template <class Element>
std::shared_ptr<void> expand(const Tensor& values, const StoredMatrix& index, Element magnitude_mask) {
  const int64_t runs = values.shape[1] / 2;
  const auto dense = std::make_shared<std::vector<Element>>(2 * values.shape.count());
  const Element* pair = static_cast<const Element*>(values.data);
  for (int64_t row = 0; row < values.shape[0]; ++row) {
    for (int64_t run = 0; run < runs; ++run, pair += 2) {
      const int codes = static_cast<const uint8_t*>(index.data)[index.place(row, run / 2)] >> (run % 2 * 4);
      const int first = codes & 3, second = (codes >> 2 & 3) + 1;
      const bool has_first = pair[0] & magnitude_mask, has_second = pair[1] & magnitude_mask;
      if (first == 3 || second == 4 || (first == second && has_first && has_second)) {
        fail("index has the codes (", first, ", ", second - 1, ") for run ", run, " of row ", row,
             ", but codes go from 0 to 2, and two values may not share a place");
      }
      Element* out = dense->data() + 4 * (row * runs + run);
      out[first] = pair[0];
      if (has_second) out[second] = pair[1];
    }
  }
  return {dense, dense->data()};
}

DType output_type(DType input) { return input == DType::kInt8 ? DType::kInt32 : input; }

class SparseMatmul final : public ProductAdapter {
 public:
  SparseMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        type_(node.input(kA).dtype),
        tiled_index_(node.choice("index_format", std::span(kMatrixFormatNames).first(2))) {
    require_same_type(node, {kA, kValues});
    if (node.input(kBias) && (node.input(kBias).dtype == DType::kInt32) != (type_ == DType::kInt8))
      fail("bias is ", node.input(kBias).dtype, ", but int8 operands need int32, and float16 ones floats");
    add_right_input(node, {kValues, kIndex},
                    [this](const Tensor& values, const Tensor& index, auto) { return view(values, index); });
  }

  const char* compute() const override { return type_ == DType::kInt8 ? "int8" : "fp32"; }

  void run(const Call& call) const override {
    const Stack a("a", call.input(kA), {});
    a.require_matrix();
    PairedOperands operands(a, right(call), {}, {});
    const Tensor bias = call.input(kBias);
    require_shape("bias", bias, {{operands.n()}});
    const FloatTable float_bias(type_ == DType::kInt8 ? Tensor{} : bias);
    const auto add_bias = [&](const Pair&, Product& product) {
      product.bias = float_bias.row();
      product.integer_bias = type_ == DType::kInt8 ? static_cast<const int32_t*>(bias.data) : nullptr;
    };
    run_and_report(operands.lower(call.output(0, operands.y_shape()), output_type(type_), add_bias), call);
  }

 private:
  RightOperands view(const Tensor& values, const Tensor& codes) const {
    if (values.shape.rank() != 2 || values.shape[1] % 4)
      fail("values has shape ", values.shape, ", but needs [N, K / 2] with K a multiple of 8");
    const int64_t n = values.shape[0], bytes = values.shape[1] / 4;
    require_shape("index", codes,
                  {tiled_index_ ? Shape{ceil_div(bytes, kIndexRun), ceil_div(n, kNzRows), kNzRows, kIndexRun}
                                : Shape{n, bytes}});
    StoredMatrix index;
    index.data = codes.data;
    index.row_stride = tiled_index_ ? kIndexRun : bytes;
    index.run = tiled_index_ ? kIndexRun : 0;
    index.run_stride = round_up(n, kNzRows) * kIndexRun;
    const auto dense = type_ == DType::kInt8 ? expand<uint8_t>(values, index, 0xff)
                                             : expand<uint16_t>(values, index, 0x7fff);
    Stack stack("values", {type_, {n, 8 * bytes}, dense.get()}, {});
    stack.first.is_sparse = true;
    return {stack, dense};
  }

  DType type_;
  bool tiled_index_;
};

std::vector<OutputRule> infer(const Node& node) {
  if (node.input(kA).shape.rank() != 2 || node.input(kValues).shape.rank() != 2) return {};
  return {{output_type(node.input(kA).dtype), {{kA, 0}, {kValues, 0}}}};
}

}  // namespace

OpDef sparse_matmul_op() {
  const std::vector<DType> types = {DType::kInt8, DType::kFloat16};
  return {.domain = kDomain,
          .type = "SparseMatmul",
          .inputs = {{"a", types},
                     {"values", types},
                     {"index", kUint8},
                     {"bias", {DType::kInt32, DType::kFloat32, DType::kFloat16}, true}},
          .outputs = {{"y", {DType::kInt32, DType::kFloat16}}},
          .attributes = {{"index_format", "nd"}, {"variant", "auto"}},
          .adapter = factory_of<SparseMatmul>,
          .infer = infer};
}

}  // namespace catlass
