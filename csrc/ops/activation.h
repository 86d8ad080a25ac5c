#pragma once

namespace catlass {

// kGelu is the tanh approximation.
enum class Activation : int { kNone, kRelu, kSilu, kGelu, kLeakyRelu, kSigmoid, kTanh };
constexpr const char* kActivationNames[] = {"none", "relu", "silu", "gelu", "leaky_relu", "sigmoid", "tanh"};
// How many of those the decoder ops offer.
constexpr int kDecoderActivations = 4;

}  // namespace catlass
