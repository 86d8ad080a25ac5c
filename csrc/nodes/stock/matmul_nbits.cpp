#include "nodes/linear_adapter.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kA, kB, kScales, kZeroPoints, kGroupIndex, kBias };

class MatMulNBits final : public LinearAdapter {
 public:
  MatMulNBits(const Node& node, const KernelChoice& choice) : LinearAdapter(choice) {
    const BlockedLayout layout = {node.integer("N"), node.integer("K"), node.integer("bits"),
                                  node.integer("block_size")};
    if (layout.bits != 2 && layout.bits != 4 && layout.bits != 8)
      decline("bits=", layout.bits, " is not 2, 4 or 8");
    require_same_type(node, {kA, kBias});
    add_weight(node, {kB, kScales, kZeroPoints},
               [layout](const Tensor& codes, const Tensor& scales, const Tensor& zeros) {
                 return view_blocked_weight(layout, codes, scales, zeros);
               });
    fixed_.compute = choice.options.compute.value_or(
        node.integer("accuracy_level") == kInt8Level ? Compute::kInt8 : Compute::kFp32);
  }

  void run(const Call& call) const override { multiply(call, call.input(kA), call.input(kBias), {}); }
};

}  // namespace

OpDef matmul_nbits_op() {
  return {
      .domain = kMicrosoft,
      .type = "MatMulNBits",
      .inputs = {{"A", kFloats},
                 {"B", {DType::kUint8}},
                 {"scales", kFloats},
                 {"zero_points", {DType::kUint8, DType::kFloat32, DType::kFloat16, DType::kBfloat16}, true},
                 unsupported("g_idx"),
                 {"bias", kFloats, true}},
      .outputs = {{"Y", kFloats}},
      .attributes = {{"K", 0, true},
                     {"N", 0, true},
                     {"bits", 4},
                     {"block_size", 0, true},
                     {"accuracy_level", 0},
                     fixed("weight_prepacked", 0)},
      .adapter = factory_of<MatMulNBits>};
}

}  // namespace catlass
