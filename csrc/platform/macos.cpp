#include <dlfcn.h>
#include <mach-o/dyld.h>
#include <pthread/qos.h>
#include <sys/mman.h>
#include <sys/sysctl.h>

#include "platform/system.h"

namespace catlass::os {
namespace {

[[maybe_unused]] void* const kPinned = dlopen(own_library().c_str(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);

// 0 if the system has no such number. A narrower one fills the low bytes.
int64_t system_number(const char* name) {
  int64_t number = 0;
  size_t size = sizeof number;
  return sysctlbyname(name, &number, &size, nullptr, 0) == 0 ? number : 0;
}

void* map_at(void* start, int64_t bytes, int flags) {
  return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | flags, -1, 0);
}

}  // namespace

uint8_t* map_memory(int64_t bytes, PageSize) {
  void* start = map_at(nullptr, bytes, 0);
  return start == MAP_FAILED ? nullptr : static_cast<uint8_t*>(start);
}

// Here madvise would keep the contents.
void give_back_pages(uint8_t* start, int64_t bytes) { map_at(start, bytes, MAP_FIXED); }

void prefer_fast_cores() { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

Resources read_resources(const std::string&) {
  const bool has_slow_cores = system_number("hw.nperflevels") > 1;
  return {system_number("hw.logicalcpu"), has_slow_cores ? system_number("hw.perflevel0.physicalcpu") : 0,
          system_number("hw.memsize")};
}

std::string cpu_name() {
  char name[256] = {};
  size_t size = sizeof name - 1;
  sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0);
  return name;
}

#if defined(__x86_64__)
bool grants_amx() { return false; }
#elif defined(__aarch64__)
bool has_dot_product() { return system_number("hw.optional.arm.FEAT_DotProd"); }
bool has_int8_matmul() { return system_number("hw.optional.arm.FEAT_I8MM"); }
#endif

int64_t mapped_library_bytes(const std::filesystem::path&) { return 0; }

bool has_loaded_library(std::string_view part) {
  for (uint32_t index = 0; const char* path = _dyld_get_image_name(index); ++index) {
    if (std::filesystem::path(path).filename().native().find(part) != std::string::npos) return true;
  }
  return false;
}

}  // namespace catlass::os
