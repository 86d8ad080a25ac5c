// DynamicQuant and MxQuant.
#include "nodes/library/library.h"

namespace catlass {
namespace {

using Mode = QuantizeArgs::Mode;

Mode dynamic_mode(const Node& node) {
  return static_cast<Mode>(node.choice("mode", std::array{"token", "matrix"}));
}

Tensor rows_of(const Call& call) {
  const Tensor x = call.input(0);
  if (x.shape.rank() == 0) fail("x is a scalar, but needs at least one axis");
  return x;
}

class DynamicQuant final : public KernelAdapter<QuantizeKernel> {
 public:
  DynamicQuant(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), mode_(dynamic_mode(node)) {
    if (mode_ == Mode::kMatrix && node.input(1)) fail("smooth needs mode=token");
  }

  void run(const Call& call) const override {
    const Tensor x = rows_of(call), smooth = call.input(1);
    const bool by_matrix = mode_ == Mode::kMatrix;
    if (by_matrix && x.shape.rank() != 3) fail("x has shape ", x.shape, ", but mode=matrix needs [B, M, N]");
    require_shape("smooth", smooth, {{x.shape[-1]}, {1, x.shape[-1]}});
    kernel_->run({.mode = mode_,
                  .x = x.data,
                  .type = x.dtype,
                  .rows = by_matrix ? x.shape[0] : x.shape.rows(),
                  .columns = by_matrix ? x.shape.count(1, 3) : x.shape[-1],
                  .codes = call.output(0, x.shape),
                  .scales = call.output(1, by_matrix ? Shape{x.shape[0]} : x.shape.with(-1, 1)),
                  .smooth = static_cast<const float*>(smooth.data)},
                 call);
  }

 private:
  Mode mode_;
};

std::vector<OutputRule> infer_dynamic(const Node& node) {
  const auto extents = extents_of(node, 0);
  if (!extents) return {};
  if (dynamic_mode(node) == Mode::kMatrix)
    return {{DType::kFloat8E4M3, *extents}, {DType::kFloat32, {{0, 0}}}};
  std::vector<Extent> scales = *extents;
  scales.back() = {.size = 1};
  return {{DType::kInt8, *extents}, {DType::kFloat32, scales}};
}

DType mx_element(const Node& node) {
  if (node.text("elem").empty()) fail("attribute elem is empty; choose from e4m3, e5m2, e2m1");
  return read_packed_type(node, "elem", kFp8 + std::vector{DType::kFloat4E2M1});
}

class MxQuant final : public KernelAdapter<QuantizeKernel> {
 public:
  MxQuant(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        element_(mx_element(node)),
        levels_(node.integer("levels")),
        gives_coarse_(node.has_output(2)) {
    if (levels_ != 1 && levels_ != 2) fail("attribute levels is ", levels_, ", but must be 1 or 2");
    if (levels_ == 2 && element_ != DType::kFloat4E2M1) fail("two levels need elem=e2m1");
  }

  void run(const Call& call) const override {
    const Tensor x = rows_of(call);
    const int64_t k = x.shape[-1];
    if (levels_ == 2 && k % 2) fail("two levels need an even K, but x has shape ", x.shape);
    Shape scales = x.shape.with(-1, ceil_div(k, 2 * kMxBlock));
    scales.append(2);
    const Shape coarse_shape = x.shape.with(-1, ceil_div(k, kMxCoarseBlock));
    std::vector<float> unwanted(gives_coarse_ ? 0 : coarse_shape.count());
    float* coarse = gives_coarse_ ? static_cast<float*>(call.output(2, coarse_shape)) : unwanted.data();
    std::fill_n(coarse, coarse_shape.count(), 1.0f);
    kernel_->run({.mode = Mode::kMx,
                  .x = x.data,
                  .type = x.dtype,
                  .rows = x.shape.rows(),
                  .columns = k,
                  .codes = call.output(0, x.shape.with(-1, ceil_div(k, 8 / bits_of(element_)))),
                  .scales = call.output(1, scales),
                  .element = element_,
                  .coarse_scales = levels_ == 2 ? coarse : nullptr},
                 call);
  }

 private:
  DType element_;
  int64_t levels_;
  bool gives_coarse_;
};

std::vector<OutputRule> infer_mx(const Node& node) {
  const auto extents = extents_of(node, 0);
  if (!extents) return {};
  const auto in_runs = [&](int64_t run) {
    std::vector<Extent> changed = *extents;
    changed.back() = changed.back().in_runs(node, run);
    return changed;
  };
  const DType element = mx_element(node);
  std::vector<Extent> scales = in_runs(2 * kMxBlock);
  scales.push_back({.size = 2});
  return {bits_of(element) == 8 ? OutputRule{element, *extents} : OutputRule{DType::kUint8, in_runs(2)},
          {DType::kUint8, scales},
          {DType::kFloat32, in_runs(kMxCoarseBlock)}};
}

}  // namespace

OpDef dynamic_quant_op() {
  return {.domain = kDomain,
          .type = "DynamicQuant",
          .inputs = {{"x", kFloats}, {"smooth", kFloat32, true}},
          .outputs = {{"q", {DType::kInt8, DType::kFloat8E4M3}}, {"scale", kFloat32}},
          .attributes = {{"mode", "token"}},
          .adapter = factory_of<DynamicQuant>,
          .infer = infer_dynamic};
}

OpDef mx_quant_op() {
  return {.domain = kDomain,
          .type = "MxQuant",
          .inputs = {{"x", kFloats}},
          .outputs = {{"q", kFp8 + kUint8}, {"scale", kUint8}, {"scale0", kFloat32, true}},
          .attributes = {{"elem", "e4m3"}, {"levels", 1}},
          .adapter = factory_of<MxQuant>,
          .infer = infer_mx};
}

}  // namespace catlass
