#include <cstring>

#include "core/buffer.h"
#include "core/scalar.h"
#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kS, kB };

class StructuredMatmul final : public ProductAdapter {
 public:
  StructuredMatmul(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        triangular_(node.choice("kind", std::array{"symm", "trmm"})),
        right_(node.choice("side", std::array{"left", "right"})),
        upper_(node.choice("uplo", std::array{"lower", "upper"})),
        transposed_(node.flag("trans") && triangular_),
        unit_diagonal_(node.flag("unit_diag") && triangular_),
        alpha_(node.real("alpha")) {
    require_same_type(node, {kS, kB});
  }

  void run(const Call& call) const override {
    const Tensor s = call.input(kS), b = call.input(kB);
    const Stack dense("b", b, {.k_first = !right_});
    dense.require_matrix();
    const int64_t size = dense.first.k;
    require_shape("s", s, {{size, size}});
    const Buffer<char> whole(checked_product(s.shape.count(), size_of(s.dtype)));
    if (s.dtype == DType::kFloat32) {
      complete<uint32_t>(s, whole.data());
    } else {
      complete<uint16_t>(s, whole.data());
    }
    const Operand square =
        Stack("s", {s.dtype, s.shape, whole.data()}, {.k_first = right_ != transposed_}).first;

    Product product;
    product.term = right_ ? Term{dense.first, &square} : Term{square, &dense.first};
    const bool upper = upper_ != transposed_;
    if (triangular_ && right_) product.triangle = upper ? Triangle::kUpToColumn : Triangle::kFromColumn;
    if (triangular_ && !right_) product.triangle = upper ? Triangle::kFromRow : Triangle::kUpToRow;
    product.alpha = alpha_;
    product.y = call.output(0, b.shape);
    product.ldy = b.shape[1];
    ProductArgs args;
    args.y_type = b.dtype;
    args.add(product);
    run_and_report(args, call);
  }

 private:
  // Copies the triangle that counts, and fills the other with zeros or its mirror image.
  template <class Element>
  void complete(const Tensor& s, void* whole) const {
    constexpr int64_t kSquare = 32;
    const int64_t size = s.shape[0];
    const Element* from = static_cast<const Element*>(s.data);
    Element* to = static_cast<Element*>(whole);
    const auto other = [&](int64_t row) { return upper_ ? Range{0, row} : Range{row + 1, size}; };
    for (int64_t row = 0; row < size; ++row) {
      const Range kept = upper_ ? Range{row, size} : Range{0, row + 1};
      std::copy_n(from + row * size + kept.begin, kept.size(), to + row * size + kept.begin);
      if (triangular_) std::fill_n(to + row * size + other(row).begin, other(row).size(), 0);
      if (unit_diagonal_) write_float(to, s.dtype, row * size + row, 1);
    }
    // A few columns at a time, so that the rows which they mirror stay in cache.
    for (int64_t first = 0; !triangular_ && first < size; first += kSquare) {
      for (int64_t row = 0; row < size; ++row) {
        for (Range own = other(row).intersect({first, first + kSquare}); !own.empty(); ++own.begin)
          to[row * size + own.begin] = from[own.begin * size + row];
      }
    }
  }

  bool triangular_, right_, upper_, transposed_, unit_diagonal_;
  float alpha_;
};

}  // namespace

OpDef structured_matmul_op() {
  return {.domain = kDomain,
          .type = "StructuredMatmul",
          .inputs = {{"s", kFloats}, {"b", kFloats}},
          .outputs = {{"y", kFloats}},
          .attributes = {{"kind", "", true},
                         {"side", "left"},
                         {"uplo", "lower"},
                         {"trans", 0},
                         {"unit_diag", 0},
                         {"alpha", 1.0f},
                         {"variant", "auto"}},
          .adapter = factory_of<StructuredMatmul>,
          .infer = infer_like<kB>};
}

}  // namespace catlass
