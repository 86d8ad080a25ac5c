// The provider of the GPU. It has a name of its own, so that a program which takes every device of the CPU's
// provider gets what it always got.
#pragma once

#include "ep/factory.h"

namespace catlass::ep {

std::unique_ptr<Factory> make_gpu_factory(const OrtApi& api, const char* ort_version);

}  // namespace catlass::ep
