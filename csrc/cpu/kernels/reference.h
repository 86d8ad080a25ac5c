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
void reference_gate(const GateArgs& args, const Executor&);
void reference_causal_conv(const CausalConvArgs& args, const Executor&);
void reference_linear_attention(const LinearAttentionArgs& args, const Executor&);
void reference_gated_norm(const GatedNormArgs& args, const Executor&);

}  // namespace catlass
