// What the plugin and the CUDA library agree on.
#pragma once

#include "registry/device.h"

namespace catlass {

constexpr const char* kCudaKernel = "cuda";
constexpr const char* kCudaStreamKernel = "cuda_stream";
constexpr const char* kCudaGemmKernel = "cuda_gemm";
constexpr const char* kCudaUnsplitKernel = "cuda_unsplit";

// The library's one export. It throws if the plugin has another version, or if there is no usable GPU.
extern "C" __attribute__((visibility("default"))) const Device* catlass_cuda_open(const char* version);

}  // namespace catlass
