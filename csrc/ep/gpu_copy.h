// The nodes that onnxruntime puts between the CPU's and the GPU's.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

// An OrtKernelCreateFunc for MemcpyFromHost and MemcpyToHost. Its state is the OrtApi.
OrtStatus* create_copy_kernel(void* api, const OrtKernelInfo* info, OrtKernelImpl** kernel) noexcept;

// Between the host and the GPU, or within the GPU.
void copy_tensor(const OrtApi& api, const OrtValue* source, OrtValue* target);

}  // namespace catlass::ep
