// The plainest loops, in double precision, on the model's own unpacked weights. They are what the fast
// kernels are checked against, so they share no product with them.
#pragma once

#include "registry/kernels.h"

namespace catlass {

constexpr KernelName kReference = {"reference", "plain loops in double precision; slow"};

double activate_exactly(Activation activation, double x, double slope = 0);

// Fills args.scores, if it is set. That is a debugging aid, so the fast kernels use these loops for it too.
void write_scores(const AttentionArgs& args);

std::unique_ptr<LinearKernel> make_reference_linear(const Options&);
std::unique_ptr<ProductKernel> make_reference_product(const Options&);
std::unique_ptr<AttentionKernel> make_reference_attention(const Options&);
std::unique_ptr<NormKernel> make_reference_norm(const Options&);
std::unique_ptr<EmbeddingKernel> make_reference_embedding(const Options&);
std::unique_ptr<GateKernel> make_reference_gate(const Options&);
std::unique_ptr<CausalConvKernel> make_reference_causal_conv(const Options&);
std::unique_ptr<LinearAttentionKernel> make_reference_linear_attention(const Options&);
std::unique_ptr<GatedNormKernel> make_reference_gated_norm(const Options&);

}  // namespace catlass
