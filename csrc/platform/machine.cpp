#include "platform/machine.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace catlass {
namespace {

// 0 if the file is missing, or if it says "max" or -1.
int64_t read_number(const std::string& path, int skipped = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int index = 0; index <= skipped; ++index) file >> number;
  return file ? std::max<int64_t>(number, 0) : 0;
}

// Each version of control groups has files of its own, and lacks the other's.
void tighten(const std::string& group, ContainerLimits& limits) {
  const int64_t quota = read_number(group + "/cpu.max") + read_number(group + "/cpu.cfs_quota_us");
  const int64_t period = read_number(group + "/cpu.max", 1) + read_number(group + "/cpu.cfs_period_us");
  if (quota && period) limits.cpus = std::min(limits.cpus, (quota - 1) / period + 1);
  for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
    if (const int64_t bytes = read_number(group + file))
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
}

}  // namespace

ContainerLimits read_container_limits(const std::string& root) {
  ContainerLimits limits;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    // A limit on any group above ours holds too. A container may see only its own, at the top.
    const std::string top = root + "/sys/fs/cgroup/" + controllers;
    for (; path.starts_with('/'); path.erase(path.rfind('/'))) tighten(top + path, limits);
    tighten(top, limits);
  }
  return limits;
}

int64_t usable_cpus(const ContainerLimits& limits) {
  int64_t count = std::max(std::thread::hardware_concurrency(), 1u);
#ifdef __linux__
  if (cpu_set_t cpus; sched_getaffinity(0, sizeof cpus, &cpus) == 0) count = CPU_COUNT(&cpus);
#endif
  return std::min(count, limits.cpus);
}

}  // namespace catlass
