// The ops that run on an NVIDIA GPU. They have the CPU's adapters, and kernels from a library of their own.
#include "backends/backend.h"
#include "nodes/stock/stock.h"
#include "platform/system.h"
#include "registry/cuda_library.h"

namespace catlass {
namespace {

std::filesystem::path library_path() {
  const std::string given = os::environment_variable("CATLASS_EP_CUDA_LIBRARY");
  return given.empty() ? os::own_library().replace_filename("libcatlass_cuda.so") : os::path_of(given);
}

bool is_built() {
  std::error_code error;
  return exists(library_path(), error);
}

const Device& load() {
  if (!is_built()) {
    fail("backend=cuda needs the GPU kernels in ", os::text_of(library_path()),
         ", but this release has none; choose backend=cpu");
  }
  void* open = nullptr;
  try {
    open = os::find_symbol(os::load_library(library_path()), "catlass_cuda_open");
    if (!open) fail("it has no function catlass_cuda_open");
  } catch (const std::exception& error) {
    fail("backend=cuda cannot load its library: ", error.what());
  }
  return *reinterpret_cast<decltype(&catlass_cuda_open)>(open)(CATLASS_VERSION);
}

const Device& gpu() {
  static const Device& loaded = load();
  return loaded;
}

constexpr DeviceProvider kProvider = {"CatlassCudaExecutionProvider", "NVIDIA", 0x10de, is_built, gpu};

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
  const OpDef& op = *find_op(kMicrosoft, "GroupQueryAttention");
  for (size_t index = 9; index < op.inputs.size(); ++index) {
    if (node.input(index)) decline(op.inputs[index].name, " is not supported on the GPU");
  }
  if (node.integer("sliding_window_cache") || node.integer("smooth_softmax") > 0)
    decline("sliding_window_cache and smooth_softmax are not supported on the GPU");
}

template <size_t sinks>
void check_decoder_attention(const Node& node) {
  if (node.input(sinks) || node.real("scale_growth") != 0)
    decline("sinks and scale_growth are not supported on the GPU");
}

void check_head_norm(const Node& node) {
  if (node.integer("start") != 0) decline("start is not supported on the GPU");
}

void check_activation(const Node& node) {
  if (node.text("activation") == "gelu_erf") decline("gelu_erf is not supported on the GPU");
}

std::vector<Offer> gpu_ops() {
  const std::vector<KernelName> one = {{kCudaKernel, "the op's only kernel on the GPU"}};
  const std::vector<KernelName> linear = {
      {kCudaKernel, "cuda_stream for few rows, and cuda_gemm for many"},
      {kCudaStreamKernel, "streams the packed weight once for each 16 rows"},
      {kCudaGemmKernel, "decodes the weight to fp16, for a dense product"}};
  const std::vector<KernelName> attention = {
      {kCudaKernel, "flash attention, which splits long contexts while multiprocessors are idle"},
      {kCudaUnsplitKernel, "never splits, so a sequence's bits do not depend on the batch"}};
  const auto ours = [](const char* type) { return find_op(kDomain, type); };
  const auto microsofts = [](const char* type) { return find_op(kMicrosoft, type); };
  std::vector<Offer> ops = {
      {ours("QuantLinear"), linear, {1, 2, 3, 6, 7, 8, 9, 10, 11}, "fp16", check_activation},
      {ours("QuantEmbedding"), one, {0, 1, 2, 3}, "fp16"},
      {ours("RmsNorm"), one},
      {ours("HeadNorm"), one, {}, nullptr, check_head_norm},
      {ours("GatedActivation"), one, {}, nullptr, check_activation},
      {ours("CachedAttention"), attention, {3}, "fp16", check_decoder_attention<5>},
      {ours("PagedAttention"), attention, {3, 4, 5, 8, 9}, "fp16", check_decoder_attention<7>},
      {ours("LatentAppend"), one, {4, 5, 6, 8}},
      {ours("Attention"), attention, {3, 4, 5, 6, 7}, "fp16"},
      {ours("Mla"), attention, {4, 5, 6}, "fp16"},
      {ours("QuantMatmul"), one, {5}, nullptr, check_quant_matmul},
      {ours("AttentionPost"), one, {}, nullptr, check_attention_post},
      {ours("DynamicQuant"), one, {}, nullptr, check_dynamic_quant},
      {microsofts("MatMulNBits"), linear, {1, 2, 3}, "fp16"},
      {microsofts("GatherBlockQuantized"), one, {0, 1, 2, 3}, "fp16"},
      {microsofts("GroupQueryAttention"), attention, {5, 6, 7, 8}, "fp16", check_group_query_attention}};
  for (const OpDef& op : take_ops()) {
    ops.push_back({.op = &op, .kernels = one, .host_inputs = {1, 2, 3, 4}, .only_moves = true});
    if (op.inputs.back().name == "updates") ops.back().host_inputs = {1};
  }
  for (const OpDef& norm : norm_ops()) ops.push_back({find_op(norm.domain, norm.type), one});
  return ops;
}

struct Cuda final : Backend {
  Cuda() : Backend("cuda", gpu_ops()) { provider = &kProvider; }

  void adjust(const OptionMap& given, Options& options) const override {
    if (options.compute)
      fail("option compute is '", given.at("compute"), "', but backend=cuda computes in fp16");
    if (given.contains("tuning_file") || options.check)
      fail("tuning is for the CPU's kernels, and cannot go with backend=cuda");
    options.fuses = false;
  }

  void open() const override { gpu(); }

  // The attribute variant names a schedule of the CPU's, so it has no say.
  void choose(Plan& plan, const OpDef& op, const Node& node, const Options& options,
              const std::string&) const override {
    const Offer& offer = *find(op.domain, op.type);
    if (plan.kernel.empty()) plan.kernel = offer.kernels[0].name;
    if (std::ranges::count(kernel_names(offer), plan.kernel) == 0)
      decline("the op has no kernel '", plan.kernel, "' on the GPU");
    if (offer.check) offer.check(node);
    plan.adapter = op.adapter.create(node, {plan.kernel, options, true, &gpu()});
    plan.isa = name;
    plan.compute = offer.compute;
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const auto& backend = *new Cuda;
  return backend;
}

}  // namespace catlass
