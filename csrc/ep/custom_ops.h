// Our domain as onnxruntime custom ops. They give it the schemas, and run the nodes where the provider is not
// in use.
#pragma once

#include "ep/ort.h"

namespace catlass::ep {

// Lasts as long as the process, since sessions keep pointers into it.
OrtCustomOpDomain* custom_op_domain(const OrtApi& api, const char* ort_version);

}  // namespace catlass::ep
