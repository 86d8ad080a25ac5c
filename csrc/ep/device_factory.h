// Offers a back end's device to onnxruntime, with an allocator, a data transfer and a stream.
#pragma once

#include "ep/factory.h"

namespace catlass::ep {

std::unique_ptr<Factory> make_device_factory(const OrtApi& api, const char* ort_version,
                                             const Backend& backend);

}  // namespace catlass::ep
