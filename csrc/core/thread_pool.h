// Threads for calls that do not come through onnxruntime, whose pool is otherwise used.
#pragma once

#include <cstddef>

namespace catlass {

// Calls task(state, lane) for each lane, on the caller and on threads that sleep when idle. While another
// call has those threads, the caller runs every lane itself.
void run_on_own_threads(int lanes, void (*task)(void* state, size_t lane), void* state);

}  // namespace catlass
