#pragma once

namespace catlass {

// kGelu is the tanh approximation, and kGeluErf the function itself.
enum class Activation : int { kNone, kRelu, kSilu, kGelu, kGeluErf, kSigmoid, kTanh, kLeakyRelu };
constexpr const char* kActivationNames[] = {"none",     "relu",    "silu", "gelu",
                                            "gelu_erf", "sigmoid", "tanh", "leaky_relu"};
// How many of those the decoder ops offer: all that need no slope.
constexpr int kDecoderActivations = 7;

// A variant of SwiGLU: g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta), with g = min(gate, limit).
struct ClampedSwiGlu {
  float alpha;
  float beta;
  float limit;
};

}  // namespace catlass
