#include <link.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <set>

#include "core/error.h"
#include "platform/system.h"

namespace catlass::os {
namespace {

// 0 if the file is missing, or if it says "max" or -1.
int64_t read_number(const std::string& path, int skipped = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int index = 0; index <= skipped; ++index) file >> number;
  return file ? std::max<int64_t>(number, 0) : 0;
}

// Each version of control groups has files of its own, and lacks the other's.
void tighten(const std::string& group, Resources& limits) {
  const int64_t quota = read_number(group + "/cpu.max") + read_number(group + "/cpu.cfs_quota_us");
  const int64_t period = read_number(group + "/cpu.max", 1) + read_number(group + "/cpu.cfs_period_us");
  if (quota && period) limits.cpus = std::min(limits.cpus, (quota - 1) / period + 1);
  for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
    if (const int64_t bytes = read_number(group + file))
      limits.memory_bytes = std::min(limits.memory_bytes, bytes);
  }
}

Resources container_limits(const std::string& root) {
  Resources limits = {sysconf(_SC_NPROCESSORS_CONF), 0, sysconf(_SC_PHYS_PAGES) * page_bytes()};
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

// Of a file such as "0-3,8".
std::set<int> read_cpu_list(const std::string& path) {
  std::ifstream file(path);
  std::set<int> cpus;
  for (int first, last; file >> first; file.ignore()) {
    if (last = first; file.peek() == '-') file.ignore() >> last;
    for (; first <= std::min(last, CPU_SETSIZE - 1); ++first) cpus.insert(first);
  }
  return cpus;
}

// Each fast CPU, and the first CPU of its core. Empty if all are alike.
std::map<int, int> read_fast_cpus(const std::string& root) {
  const std::string devices = root + "/sys/devices/";
  const auto about = [&](int cpu, const char* file) { return concat(devices, "system/cpu/cpu", cpu, file); };
  // Intel lists its performance cores. Others rate each CPU, and the best of equal ones may be a little
  // ahead.
  std::set<int> fast = read_cpu_list(devices + "cpu_core/cpus");
  if (fast.empty()) {
    std::map<int, int64_t> capacities;
    int64_t most = 0;
    for (const int cpu : read_cpu_list(devices + "system/cpu/online"))
      most = std::max(most, capacities[cpu] = read_number(about(cpu, "/cpu_capacity")));
    for (const auto& [cpu, capacity] : capacities) {
      if (3 * capacity >= 2 * most) fast.insert(cpu);
    }
    if (fast.size() == capacities.size()) return {};
  }
  std::map<int, int> cores;
  for (const int cpu : fast) {
    const std::set<int> siblings = read_cpu_list(about(cpu, "/topology/thread_siblings_list"));
    cores[cpu] = siblings.empty() ? cpu : *siblings.begin();
  }
  return cores;
}

// Never destroyed, since our threads outlive static destructors.
const std::map<int, int>& fast_cpus() {
  static const auto& cpus = *new std::map<int, int>(read_fast_cpus(""));
  return cpus;
}

cpu_set_t allowed_cpus() {
  cpu_set_t cpus;
  // It fails on a machine with more CPUs than the set holds.
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) std::memset(&cpus, 0xff, sizeof cpus);
  return cpus;
}

}  // namespace

uint8_t* map_memory(int64_t bytes, PageSize size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (size == PageSize::kHuge ? 0 : MAP_NORESERVE);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  if (size != PageSize::kDefault)
    madvise(start, bytes, size == PageSize::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return static_cast<uint8_t*>(start);
}

void give_back_pages(uint8_t* start, int64_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

void prefer_fast_cores() {
  cpu_set_t allowed = allowed_cpus(), fast = {};
  for (const auto& [cpu, core] : fast_cpus()) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &fast);
  }
  if (CPU_COUNT(&fast) > 0) sched_setaffinity(0, sizeof fast, &fast);
}

Resources read_resources(const std::string& root) {
  static const Resources own_limits = container_limits("");
  Resources resources = root.empty() ? own_limits : container_limits(root);
  const cpu_set_t allowed = allowed_cpus();
  resources.cpus = std::min<int64_t>(resources.cpus, CPU_COUNT(&allowed));
  std::set<int> cores;
  int fast = 0;
  for (const auto& [cpu, core] : root.empty() ? fast_cpus() : read_fast_cpus(root)) {
    if (CPU_ISSET(cpu, &allowed)) ++fast, cores.insert(core);
  }
  if (fast < CPU_COUNT(&allowed)) resources.fast_cores = std::ssize(cores);
  return resources;
}

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  std::map<std::string, std::string> facts;
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos) facts[line.substr(0, line.find('\t'))] = line.substr(colon + 2);
  }
  if (!facts.contains("cpu family"))
    return concat("implementer ", facts["CPU implementer"], ", part ", facts["CPU part"]);
  return concat(facts["model name"], " (family ", facts["cpu family"], ", model ", facts["model"], ")");
}

#if defined(__x86_64__)
// Linux lets a process use AMX only once it has asked, since signals then need more stack.
bool grants_amx() {
  constexpr int kRequestPermission = 0x1023, kMatrixData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kMatrixData) == 0;
}
#elif defined(__aarch64__)
// HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
bool has_dot_product() { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_int8_matmul() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

int64_t mapped_library_bytes(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](auto& record) {
    return bool(file.read(reinterpret_cast<char*>(&record), sizeof record));
  };
  Elf64_Ehdr header;
  // dlopen itself refuses a file whose headers are foreign or cut short.
  if (!read(header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64)
    return 0;
  file.seekg(header.e_phoff);
  uint64_t end = 0;
  Elf64_Phdr segment;
  for (int index = 0; index < header.e_phnum && read(segment); ++index) {
    if (segment.p_type == PT_LOAD) end = std::max(end, segment.p_offset + segment.p_filesz);
  }
  return std::min<uint64_t>(end, INT64_MAX);
}

bool has_loaded_library(std::string_view part) {
  const auto matches = [](dl_phdr_info* library, size_t, void* wanted) -> int {
    const std::string_view path = library->dlpi_name;
    return path.find(*static_cast<std::string_view*>(wanted), path.rfind('/') + 1) != path.npos;
  };
  return dl_iterate_phdr(matches, &part);
}

}  // namespace catlass::os
