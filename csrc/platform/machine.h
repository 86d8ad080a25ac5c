// How many threads suit this machine.
#pragma once

#include "platform/system.h"

namespace catlass {

constexpr int kMaxThreads = 1024;

// One for each CPU. But where there are slow cores, one for each fast core: a step ends with its slowest
// thread.
int default_threads(const os::Resources& resources);

// How many of so many threads must run on slow cores, or share a fast one.
int slow_threads_among(int threads);

}  // namespace catlass
