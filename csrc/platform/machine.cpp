#include "platform/machine.h"

#include <algorithm>

namespace catlass {

int default_threads(const os::Resources& resources) {
  const int64_t cores = resources.fast_cores ? resources.fast_cores : resources.cpus;
  return static_cast<int>(std::clamp<int64_t>(std::min(cores, resources.cpus), 1, kMaxThreads));
}

int slow_threads_among(int threads) {
  static const int64_t fast = os::read_resources("").fast_cores;
  return fast ? static_cast<int>(std::max<int64_t>(threads - fast, 0)) : 0;
}

}  // namespace catlass
