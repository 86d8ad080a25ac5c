// A user's library of native kernels, as the option kernel_library names it.
#pragma once

#include <span>
#include <string>

#include "include/catlass_kernel.h"

namespace catlass {

// Our Python package passes on only what its caller gave it, and says so here.
void vouch_for_kernel_library(const std::string& path);

// Loads the library, and checks its version and its list. The kernels last as long as the process.
std::span<const CatlassKernel> load_kernel_library(const std::string& path);

}  // namespace catlass
