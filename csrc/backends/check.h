// Measures a kernel against the reference, on the inputs of a real run.
#pragma once

#include <atomic>

#include "backends/backend.h"

namespace catlass {

// Makes a plan also run the reference kernel, and keep its largest relative error in `error`.
void add_check(Plan& plan, const OpDef& op, const Node& node, const Options& options,
               std::atomic<float>& error);

}  // namespace catlass
