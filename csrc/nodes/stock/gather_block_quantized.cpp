#include "nodes/embedding_adapter.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum : size_t { kData, kIndices, kScales, kZeroPoints };

std::unique_ptr<Adapter> create(const Node& node, const KernelChoice& choice) {
  const int64_t bits = node.integer("bits"), block_size = node.integer("block_size");
  const int64_t gather_axis = node.integer("gather_axis"), quantize_axis = node.integer("quantize_axis");
  require_constant_matrix(node.input(kData));
  require_same_type(node, {kData, kZeroPoints});
  if ((gather_axis != 0 && gather_axis != -2) || (quantize_axis != 1 && quantize_axis != -1)) {
    decline("it does not gather whole rows that are quantized along their length");
  }
  const bool in_bytes = node.input(kData).dtype == DType::kUint8;
  if (bits != 4 && !(in_bytes && (bits == 2 || bits == 8))) decline("bits=", bits, " is not supported");
  if (block_size < 16 || block_size % 16 != 0 || block_size > kMaxMatrixSide)
    decline("block_size is no multiple of 16");

  const auto view = [=](const Tensor& data, const Tensor& scales, const Tensor& zero_points) {
    // uint8 data packs several codes in a byte, and its default zero point is the middle code, not 0.
    const int64_t in_element = in_bytes ? 8 / bits : 1;
    WeightView table = view_matrix({data.dtype, data.shape.with(1, data.shape[1] * in_element), data.data},
                                   /*k_first=*/false);
    const int64_t blocks = ceil_div(table.k, block_size), zero_columns = ceil_div(blocks, in_element);
    require_shape("scales", scales, {table.n, blocks});
    require_shape("zero_points", zero_points, {table.n, zero_columns});
    table.block_size = block_size;
    table.scales = table_of(scales, blocks, 1);
    if (zero_points) table.zero_points = table_of(zero_points, zero_columns * in_element, 1);
    if (!zero_points && !in_bytes) table.zero_points = zero_of(data.dtype);
    table.values.bits = table.zero_points.bits = static_cast<int>(bits);
    table.format = &find_format(DType::kUint8, bits, scales.dtype);
    return table;
  };
  EmbeddingArgs fixed;
  fixed.negative_from_end = true;
  fixed.y_type = node.input(kScales).dtype;
  return std::make_unique<EmbeddingAdapter>(node, choice, kIndices,
                                            WeightInput::Indices{kData, kScales, kZeroPoints}, view, fixed);
}

}  // namespace

OpDef gather_block_quantized_op() {
  const std::vector<DType> codes = {DType::kUint8, DType::kInt4, DType::kUint4};
  return {.domain = kMicrosoft,
          .type = "GatherBlockQuantized",
          .inputs = {{"data", codes},
                     {"indices", {DType::kInt64, DType::kInt32}},
                     {"scales", kFloats},
                     {"zero_points", codes, true}},
          .outputs = {{"output", kFloats}},
          .attributes = {{"bits", 4}, {"block_size", 128}, {"gather_axis", 0}, {"quantize_axis", 1}},
          .adapter = {kernel_names<EmbeddingKernel>, create}};
}

}  // namespace catlass
