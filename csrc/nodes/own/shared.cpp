#include "nodes/own/shared.h"

#include "formats/gguf_panels.h"

namespace catlass {

std::vector<Port> weight_ports(const std::string& suffix, bool optional) {
  std::vector<DType> types = kFloats;
  for (const auto formats : {weight_formats(), gguf_formats()}) {
    for (const WeightFormat& format : formats) {
      if (std::ranges::count(types, format.code_type) == 0) types.push_back(format.code_type);
    }
  }
  return {{"weight" + suffix, types, optional},
          {"scales" + suffix, {DType::kFloat32, DType::kFloat16, DType::kUint8}, true},
          {"zero_points" + suffix, {DType::kUint8, DType::kFloat32}, true}};
}

WeightInput::View weight_view(const Node& node) {
  return [k = node.integer("k"), block_size = node.integer("block_size")](
             const Tensor& weight, const Tensor& scales, const Tensor& zero_points) {
    const Shape& shape = weight.shape;
    if (is_float(weight.dtype)) {
      if (scales || zero_points) fail("a ", weight.dtype, " weight takes neither scales nor zero points");
      if (shape.rank() != 2 || shape[1] != k)
        fail("the weight has shape ", shape, ", but needs [N, ", k, "]");
      return view_matrix(weight, /*k_first=*/false);
    }
    if (!scales) {
      const WeightView view = view_gguf_weight(k, weight);
      if (zero_points || block_size != 32)
        fail("a weight of ", view.format->name, " takes no zero points, and needs block_size=32");
      return view;
    }
    if (shape.rank() == 3 && shape[2] % 2 == 1) {
      if (zero_points || block_size != 32)
        fail("a rotated weight takes no zero points, and needs block_size=32");
      return view_rotated_weight(k, weight, scales);
    }
    const int64_t bits =
        shape.rank() == 3 && block_size > 0 && shape[2] <= block_size ? 8 * shape[2] / block_size : 0;
    if (bits == 0 || 8 * shape[2] != bits * block_size) {
      fail("the weight has shape ", shape, ", but block_size=", block_size, " needs [N, blocks, ",
           block_size / 2, "] at 4 bits or [N, blocks, ", block_size, "] at 8");
    }
    const bool per_channel = scales.shape == Shape{shape[0], 1};
    const WeightView view =
        view_blocked_weight({shape[0], k, bits, block_size, per_channel}, weight, scales, zero_points);
    if (!per_channel && scales.shape != Shape{shape[0], shape[1]}) {
      fail("scales has shape ", scales.shape, ", but needs ", Shape{shape[0], shape[1]}, " or ",
           Shape{shape[0], 1});
    }
    return view;
  };
}

WeightInput::View linear_weight_view(const Node& node) {
  if (node.text("compute") != "int8_token") return weight_view(node);
  return [view_of = weight_view(node)](const Tensor& weight, const Tensor& scales,
                                       const Tensor& zero_points) {
    const WeightView view = view_of(weight, scales, zero_points);
    if (!view.integers() || view.gguf() || view.values.bits != 8 || view.block_size < view.k || zero_points)
      fail("compute=int8_token needs 8-bit weights with scales [N, 1] and no zero points");
    return view;
  };
}

Compute read_compute(const Node& node, size_t first, const Options& options) {
  const auto asked = static_cast<Compute>(node.choice("compute", kComputeNames));
  const StaticInput& weight = node.input(first);
  const bool has_blocks = !node.input(first + 1) && weight.has_shape && weight.shape.rank() == 3;
  const WeightFormat* gguf = has_blocks ? find_gguf_format(weight.dtype, weight.shape[2]) : nullptr;
  const auto may_be = [&](auto is_of_kind) {
    if (gguf) return (gguf->*is_of_kind)();
    return std::ranges::any_of(weight_formats(), [&](const WeightFormat& format) {
      return (format.*is_of_kind)() && format.code_type == weight.dtype &&
             format.has_e8m0_scales == (node.input(first + 1).dtype == DType::kUint8);
    });
  };
  if (options.compute == Compute::kFp32) return Compute::kFp32;
  if (may_be(&WeightFormat::is_e2m1))
    return options.compute || asked == Compute::kInt8Fp4 ? Compute::kInt8Fp4 : Compute::kFp32;
  if (!may_be(&WeightFormat::is_integer)) return Compute::kFp32;
  return options.compute && asked == Compute::kFp32 ? Compute::kInt8 : asked;
}

Activation read_activation(const Node& node) {
  return static_cast<Activation>(
      node.choice("activation", std::span(kActivationNames).first(kDecoderActivations)));
}

}  // namespace catlass
