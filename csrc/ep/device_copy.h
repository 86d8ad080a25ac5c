// Copies to and from a device.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

// For the nodes MemcpyFromHost and MemcpyToHost, which onnxruntime puts between the CPU's and the device's.
OrtKernelImpl* new_copy_kernel(const OrtApi& api, const DeviceProvider& provider);

// Between the host and the device, or within the device.
void copy_tensor(const OrtApi& api, const Device& device, const OrtValue* source, OrtValue* target);

}  // namespace catlass::ep
