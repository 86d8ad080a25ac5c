// How much of the machine this process may use.
#pragma once

#include <cstdint>
#include <string>

namespace catlass {

// What Linux's control groups allow, as in a container. INT64_MAX stands for no limit.
struct ContainerLimits {
  int64_t cpus = INT64_MAX;
  int64_t memory_bytes = INT64_MAX;
};

// `root` is put before the paths in /proc and /sys.
ContainerLimits read_container_limits(const std::string& root);

// Asked anew each time, since a worker may pin itself after its parent has used the library.
int64_t usable_cpus(const ContainerLimits& limits);

}  // namespace catlass
