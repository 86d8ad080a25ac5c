#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kC, kShapes, kAlpha, kBeta };

// Deals out the matrices of one flat input.
class FlatBuffer {
 public:
  FlatBuffer(const char* name, const Tensor& tensor) : name_(name), tensor_(tensor) {
    require_shape(name, tensor, {{tensor.shape.count()}});
  }

  Tensor take(int64_t rows, int64_t columns) {
    const int64_t start = used_, size = checked_product(rows, columns);
    if (size > tensor_.shape[0] - used_)
      fail(name_, " has ", tensor_.shape[0], " elements, too few for another ", rows, " x ", columns,
           " after ", used_);
    used_ += size;
    return {tensor_.dtype, {rows, columns}, advance(tensor_.data, tensor_.dtype, start)};
  }

  void require_used_up() const {
    if (used_ != tensor_.shape[0])
      fail(name_, " has ", tensor_.shape[0], " elements, but shapes accounts for ", used_);
  }

 private:
  const char* name_;
  Tensor tensor_;
  int64_t used_ = 0;
};

class GroupGemm final : public ProductAdapter {
 public:
  GroupGemm(const Node& node, const KernelChoice& choice) : ProductAdapter(choice) {
    require_same_type(node, {kA, kB, kC});
  }

  void run(const Call& call) const override {
    const Tensor c = call.input(kC), shapes = call.input(kShapes);
    if (shapes.shape.rank() != 2 || shapes.shape[1] != 3)
      fail("shapes has shape ", shapes.shape, ", but needs [G, 3]");
    const int64_t count = shapes.shape[0];
    const auto alpha = FloatTable::by_group("alpha", call.input(kAlpha), -1, count);
    const auto beta = FloatTable::by_group("beta", call.input(kBeta), -1, count);
    FlatBuffer a("a", call.input(kA)), b("b", call.input(kB)), addends("c", c);
    char* y = static_cast<char*>(call.output(0, c.shape));
    ProductArgs args;
    args.y_type = args.c_type = c.dtype;
    std::deque<Operand> rights;
    for (int64_t group = 0; group < count; ++group) {
      const int64_t* sizes = static_cast<const int64_t*>(shapes.data) + 3 * group;
      const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
      if (std::min({m, n, k}) < 0)
        fail("shapes[", group, "] is ", Shape{m, n, k}, ", but sizes must not be negative");
      Product product;
      product.term = {Stack("a", a.take(m, k), {}).first,
                      &rights.emplace_back(Stack("b", b.take(k, n), {.k_first = true}).first)};
      product.alpha = alpha.row()[group];
      product.beta = beta.row()[group];
      product.c = addends.take(m, n).data;
      product.y = y + (static_cast<const char*>(product.c) - static_cast<const char*>(c.data));
      product.ldy = n;
      args.add(product);
    }
    for (const FlatBuffer& buffer : {a, b, addends}) buffer.require_used_up();
    run_and_report(args, call);
  }
};

}  // namespace

OpDef group_gemm_op() {
  return {.domain = kDomain,
          .type = "GroupGemm",
          .inputs = {{"a", kFloats},
                     {"b", kFloats},
                     {"c", kFloats},
                     {"shapes", kInt64},
                     {"alpha", kFloat32},
                     {"beta", kFloat32}},
          .outputs = {{"y", kFloats}},
          .attributes = {{"variant", "auto"}},
          .adapter = factory_of<GroupGemm>,
          .infer = infer_like<kC>};
}

}  // namespace catlass
