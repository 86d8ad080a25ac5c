#include "nodes/gpu_ops.h"

#include "nodes/stock/stock.h"

namespace catlass {

const OpDef& slice_op();
const OpDef& gather_op();

namespace {

void check_quant_matmul(const Node& node) {
  if (node.text("a_mode") == "group") decline("scales by block are not supported on the GPU");
}

void check_attention_post(const Node& node) {
  if (node.input(1).dtype == DType::kFloat32 || node.input(2).dtype == DType::kFloat32)
    decline("fp32 weights are not supported on the GPU");
}

void check_dynamic_quant(const Node& node) {
  if (node.text("mode") == "matrix") decline("mode=matrix is not supported on the GPU");
}

void check_group_query_attention(const Node& node) {
  if (node.input(10)) decline("attention_bias is not supported on the GPU");
}

std::vector<GpuOp> list_gpu_ops() {
  const std::vector<KernelName> one = {{kCudaKernel, "the op's only kernel on the GPU"}};
  const std::vector<KernelName> linear = {
      {kCudaKernel, "cuda_stream for few rows, and cuda_gemm for many"},
      {kCudaStreamKernel, "streams the packed weight once for each 16 rows"},
      {kCudaGemmKernel, "decodes the weight to fp16, for a dense product"}};
  const std::vector<KernelName> attention = {
      {kCudaKernel, "flash attention, which splits long contexts while multiprocessors are idle"},
      {kCudaUnsplitKernel, "never splits, so a sequence's bits do not depend on the batch"}};
  const auto ours = [](const char* type) { return find_op(kDomain, type); };
  std::vector<GpuOp> ops = {{ours("QuantLinear"), {1, 2, 3, 6, 7, 8, 9, 10, 11}, linear, "fp16"},
                            {ours("QuantEmbedding"), {0, 1, 2, 3}, one, "fp16"},
                            {ours("RmsNorm"), {}, one, nullptr},
                            {ours("HeadNorm"), {}, one, nullptr},
                            {ours("GatedActivation"), {}, one, nullptr},
                            {ours("CachedAttention"), {3}, attention, "fp16"},
                            {ours("PagedAttention"), {3, 4, 5}, attention, "fp16"},
                            {ours("LatentAppend"), {4, 5, 6}, one, nullptr},
                            {ours("Attention"), {3, 4, 5, 6, 7}, attention, "fp16"},
                            {ours("Mla"), {4, 5, 6}, attention, "fp16"},
                            {ours("QuantMatmul"), {5}, one, nullptr, check_quant_matmul},
                            {ours("AttentionPost"), {}, one, nullptr, check_attention_post},
                            {ours("DynamicQuant"), {}, one, nullptr, check_dynamic_quant},
                            {find_op(kMicrosoft, "MatMulNBits"), {1, 2, 3}, linear, "fp16"},
                            {find_op(kMicrosoft, "GatherBlockQuantized"), {0, 1, 2, 3}, one, "fp16"},
                            {find_op(kMicrosoft, "GroupQueryAttention"),
                             {5, 6, 7, 8},
                             attention,
                             "fp16",
                             check_group_query_attention},
                            {&slice_op(), {1, 2, 3, 4}, one, nullptr, nullptr, true},
                            {&gather_op(), {1}, one, nullptr, nullptr, true}};
  for (const OpDef& norm : norm_ops()) ops.push_back({find_op(norm.domain, norm.type), {}, one, nullptr});
  return ops;
}

}  // namespace

bool GpuOp::has_kernel(std::string_view name) const {
  return std::ranges::any_of(kernels, [&](const KernelName& kernel) { return name == kernel.name; });
}

const std::vector<GpuOp>& gpu_ops() {
  static const std::vector<GpuOp> ops = list_gpu_ops();
  return ops;
}

const GpuOp* find_gpu_op(std::string_view domain, std::string_view type) {
  for (const GpuOp& found : gpu_ops()) {
    if (domain == found.op->domain && type == found.op->type) return &found;
  }
  return nullptr;
}

}  // namespace catlass
