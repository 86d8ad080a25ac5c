#pragma once

#include "registry/cuda_library.h"

namespace catlass::cuda {

std::unique_ptr<LinearKernel> make_linear(const std::string& name);
std::unique_ptr<AttentionKernel> make_attention(const std::string& name);
std::unique_ptr<EmbeddingKernel> make_embedding();
std::unique_ptr<NormKernel> make_norm();
std::unique_ptr<GateKernel> make_gate();
std::unique_ptr<ProductKernel> make_product();
std::unique_ptr<QuantizeKernel> make_quantize();

}  // namespace catlass::cuda
