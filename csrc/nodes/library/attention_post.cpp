#include "nodes/library/product_adapter.h"

namespace catlass {
namespace {

enum : size_t { kX, kWUv, kWO, kWUvScale, kSmoothUv, kWOScale, kSmoothO };

// Enough to hide the reading of the weights, which each tile repeats.
constexpr int64_t kTileTokens = 264;

// The inputs of one projection.
struct Projection {
  const char* name;
  const char* scale_name;
  const char* smooth_name;
  size_t weight, scale, smooth;
};
constexpr Projection kProjections[] = {{"w_uv", "w_uv_scale", "smooth_uv", kWUv, kWUvScale, kSmoothUv},
                                       {"w_o", "w_o_scale", "smooth_o", kWO, kWOScale, kSmoothO}};

StackForm output_form(const Node& node) {
  return {.format = static_cast<Layout>(node.choice("w_o_format", std::span(kMatrixFormatNames).first(2))),
          .k_first = true,
          .lines = node.integer("n"),
          .k = node.integer("k")};
}

class AttentionPost final : public ProductAdapter {
 public:
  AttentionPost(const Node& node, const KernelChoice& choice)
      : ProductAdapter(choice),
        quantizer_(choice.helper<QuantizeKernel>()),
        gives_heads_(node.has_output(1)),
        quantized_output_(node.input(kWO).dtype == DType::kInt8) {
    for (const Projection& stage : kProjections) {
      const bool quantized = node.input(stage.weight).dtype == DType::kInt8;
      if (quantized && !node.input(stage.scale)) fail(stage.name, " is int8, so it needs ", stage.scale_name);
      if (!quantized && (node.input(stage.scale) || node.input(stage.smooth)))
        fail(stage.name, " holds floats, so it takes neither a scale nor smoothing");
      if (!quantized) require_same_type(node, {kX, stage.weight});
      const StackForm form = stage.weight == kWO ? output_form(node) : StackForm{.k_first = true};
      add_right_input(node, {stage.weight},
                      [&stage, form](const Tensor& w, auto...) { return Stack(stage.name, w, form); });
    }
    for (const char* hint : {"tile_b", "tile_s"}) {
      if (node.integer(hint) < 0)
        fail("attribute ", hint, " is ", node.integer(hint), ", but must not be negative");
    }
  }

  const char* compute() const override { return quantized_output_ ? "int8" : "fp32"; }

  void run(const Call& call) const override {
    const Tensor x = call.input(kX);
    const auto w_uv = right(call, 0), w_o = right(call, 1);
    const Operand &first = w_uv->stack.first, &second = w_o->stack.first;
    w_o->stack.require_matrix();
    if (x.shape.rank() != 4 || w_uv->stack.batch != Shape{x.shape[2]} || first.k != x.shape[3]) {
      fail("x has shape ", x.shape, " and w_uv holds ", w_uv->stack.batch, " matrices of ", first.k, " x ",
           first.lines, ", but they need [B, S, N, R] and [N, R, V]");
    }
    const Shape joined = {x.shape[0], x.shape[1], checked_product(x.shape[2], first.lines)};
    if (second.k != joined[2]) fail("w_o has ", second.k, " rows, but needs N * V = ", joined[2]);
    require_shape("w_uv_scale", call.input(kWUvScale), {{x.shape[2], 1, first.lines}});
    require_shape("w_o_scale", call.input(kWOScale), {{1, second.lines}});
    // The tokens go through both stages in tiles, so that what lies between is still in the cache.
    const int64_t tokens = joined.rows(),
                  tile = ceil_div(tokens, std::max<int64_t>(ceil_div(tokens, kTileTokens), 1));
    const Buffer<char> unwanted(gives_heads_ ? 0 : checked_product(tile * second.k, size_of(x.dtype)));
    void* heads = gives_heads_ ? call.output(1, joined) : nullptr;
    void* y = call.output(0, joined.with(-1, second.lines));
    for (int64_t done = 0; done < tokens && second.k + second.lines > 0; done += tile) {
      const int64_t count = std::min(tile, tokens - done);
      void* u = gives_heads_ ? advance(heads, x.dtype, done * second.k) : unwanted.data();
      project(call, kProjections[0], *w_uv,
              {x.dtype, {count, x.shape[2], first.k}, advance(x.data, x.dtype, done * x.shape[2] * first.k)},
              u);
      project(call, kProjections[1], *w_o, {x.dtype, {count, 1, second.k}, u},
              advance(y, x.dtype, done * second.lines));
    }
  }

 private:
  // z is [tokens, heads, K], and each head has its own matrix.
  void project(const Call& call, const Projection& stage, const RightOperands& w, Tensor z, void* y) const {
    const int64_t tokens = z.shape[0], heads = z.shape[1], k = z.shape[2], n = w.stack.first.lines;
    const bool quantized = w.stack.first.type == DType::kInt8;
    const Tensor smooth = call.input(stage.smooth);
    require_shape(stage.smooth_name, smooth, {{1, k}});
    ProductArgs args;
    args.y_type = z.dtype;
    const Buffer<int8_t> codes(quantized ? z.shape.count() : 0);
    const Buffer<float> by_head(quantized ? tokens * heads : 0);
    if (quantized) {
      quantizer_->run({.mode = QuantizeArgs::Mode::kToken,
                       .x = z.data,
                       .type = z.dtype,
                       .rows = tokens * heads,
                       .columns = k,
                       .codes = codes.data(),
                       .scales = by_head.data(),
                       .smooth = static_cast<const float*>(smooth.data),
                       .heads = heads},
                      call);
      z = {DType::kInt8, z.shape, codes.data()};
    }
    const Operand all_heads = Stack("x", {z.dtype, {tokens, heads * k}, z.data}, {}).first;
    for (int64_t head = 0; head < heads; ++head) {
      Product product;
      product.term = {all_heads.only_depth({head * k, (head + 1) * k}), &w.matrices[head]};
      if (quantized) {
        product.a_scale = by_head.data() + head * tokens;
        product.b_scale = static_cast<const float*>(call.input(stage.scale).data) + head * n;
      }
      product.y = advance(y, args.y_type, head * n);
      product.ldy = heads * n;
      args.add(product);
    }
    run_and_report(args, call);
  }

  std::unique_ptr<QuantizeKernel> quantizer_;
  bool gives_heads_;
  bool quantized_output_;
};

std::vector<OutputRule> infer(const Node& node) {
  const Shape &w_uv = node.input(kWUv).shape, &w_o = node.input(kWO).shape;
  const StackForm form = output_form(node);
  if (node.input(kX).shape.rank() != 4 || w_uv.rank() != 3 ||
      w_o.rank() != (form.format == Layout::kNd ? 2 : 4))
    return {};
  const DType type = node.input(kX).dtype;
  return {{type, {{kX, 0}, {kX, 1}, lines_of(node, kWO, form)}},
          {type, {{kX, 0}, {kX, 1}, Extent::product(w_uv[0], w_uv[2])}}};
}

}  // namespace

OpDef attention_post_op() {
  const std::vector<DType> weights = kFloats + std::vector{DType::kInt8};
  return {.domain = kDomain,
          .type = "AttentionPost",
          .inputs = {{"x", kFloats},
                     {"w_uv", weights},
                     {"w_o", weights},
                     {"w_uv_scale", kFloat32, true},
                     {"smooth_uv", kFloat32, true},
                     {"w_o_scale", kFloat32, true},
                     {"smooth_o", kFloat32, true}},
          .outputs = {{"y", kFloats}, {"u", kFloats, true}},
          .attributes =
              {{"w_o_format", "nd"}, {"n", -1}, {"k", -1}, {"tile_b", 0}, {"tile_s", 0}, {"variant", "auto"}},
          .adapter = factory_of<AttentionPost>,
          .infer = infer};
}

}  // namespace catlass
