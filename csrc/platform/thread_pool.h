// Our own threads: for calls that do not come through onnxruntime, and for the option pool=own.
#pragma once

#include "core/executor.h"

namespace catlass {

// Runs the step on the caller and on threads that sleep after a millisecond without work. Until then they
// fetch what their lane of the next step is likely to read. Concurrent callers get threads of their own.
void run_on_own_threads(const ParallelStep& step);

}  // namespace catlass
