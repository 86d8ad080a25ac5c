#include <windows.h>
// It needs windows.h first.
#include <psapi.h>

#include <algorithm>
#include <bit>
#include <set>
#include <system_error>
#include <vector>

#include "core/error.h"
#include "platform/system.h"
#include "platform/x86.h"

namespace catlass::os {
namespace {

// The longest path, and the longest value of an environment variable.
constexpr DWORD kLongestText = 32768;

const HMODULE kSelf = [] {
  HMODULE self = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<const wchar_t*>(&own_library), &self);
  return self;
}();

[[noreturn]] void fail_with_last_error() {
  fail(std::system_category().message(static_cast<int>(GetLastError())));
}

std::filesystem::path file_of(HMODULE library) {
  std::wstring name(kLongestText, 0);
  name.resize(GetModuleFileNameW(library, name.data(), kLongestText));
  return name;
}

struct Cpus {
  int64_t count = 0, fast_cores = 0;
  std::vector<ULONG> fast;  // the ids of their CPU sets; empty if all are alike
};

Cpus allowed_cpus() {
  const HANDLE process = GetCurrentProcess();
  // The masks are equal unless the process was given fewer CPUs.
  DWORD_PTR own = 0, all = 0;
  GetProcessAffinityMask(process, &own, &all);
  Cpus cpus;
  cpus.count = own == all ? GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) : std::popcount(own);
  ULONG bytes = 0;
  GetSystemCpuSetInformation(nullptr, 0, &bytes, process, 0);
  std::vector<SYSTEM_CPU_SET_INFORMATION> sets(bytes / sizeof sets[0]);
  if (!GetSystemCpuSetInformation(sets.data(), sets.size() * sizeof sets[0], &bytes, process, 0)) return cpus;
  std::erase_if(
      sets, [&](const auto& set) { return own != all && !(own >> set.CpuSet.LogicalProcessorIndex & 1); });
  BYTE best = 0;
  for (const auto& set : sets) best = std::max(best, set.CpuSet.EfficiencyClass);
  std::set<std::pair<WORD, BYTE>> cores;
  for (const auto& set : sets) {
    if (set.CpuSet.EfficiencyClass < best) continue;
    cpus.fast.push_back(set.CpuSet.Id);
    cores.emplace(set.CpuSet.Group, set.CpuSet.CoreIndex);
  }
  if (cpus.fast.size() == sets.size()) return {cpus.count, 0, {}};
  cpus.fast_cores = std::ssize(cores);
  return cpus;
}

// A container is a job, which may cap both.
void apply_job_limits(Resources& resources) {
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate = {};
  QueryInformationJobObject(nullptr, JobObjectCpuRateControlInformation, &rate, sizeof rate, nullptr);
  if (rate.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP && rate.CpuRate > 0) {
    constexpr int64_t kWholeMachine = 10000;
    const int64_t machine = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    resources.cpus = std::min(resources.cpus, (rate.CpuRate * machine - 1) / kWholeMachine + 1);
  }
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {};
  QueryInformationJobObject(nullptr, JobObjectExtendedLimitInformation, &limits, sizeof limits, nullptr);
  const DWORD flags = limits.BasicLimitInformation.LimitFlags;
  if (flags & JOB_OBJECT_LIMIT_JOB_MEMORY)
    resources.memory_bytes = std::min<int64_t>(resources.memory_bytes, limits.JobMemoryLimit);
  if (flags & JOB_OBJECT_LIMIT_PROCESS_MEMORY)
    resources.memory_bytes = std::min<int64_t>(resources.memory_bytes, limits.ProcessMemoryLimit);
}

}  // namespace

std::string environment_variable(const char* name) {
  std::wstring value(kLongestText, 0);
  value.resize(GetEnvironmentVariableW(path_of(name).c_str(), value.data(), kLongestText));
  return text_of(value);
}

// Huge pages need a privilege that users seldom have.
uint8_t* map_memory(int64_t bytes, PageSize) {
  return static_cast<uint8_t*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void unmap_memory(uint8_t* start, int64_t) { VirtualFree(start, 0, MEM_RELEASE); }
int64_t page_bytes() { return 4096; }

void give_back_pages(uint8_t* start, int64_t bytes) {
  VirtualFree(start, bytes, MEM_DECOMMIT);
  if (!VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
}

// libc++ would poll, with pauses of milliseconds.
void sleep_while(std::atomic<int>& word, int value) { WaitOnAddress(&word, &value, sizeof value, INFINITE); }
void wake_sleeper(std::atomic<int>& word) { WakeByAddressSingle(&word); }

// Windows does not fork, and it ends a process without asking.
void call_in_forked_children(void (*)()) {}
void enforce_sigterm(unsigned) {}

void prefer_fast_cores() {
  if (const Cpus cpus = allowed_cpus(); cpus.fast_cores)
    SetThreadSelectedCpuSets(GetCurrentThread(), cpus.fast.data(), cpus.fast.size());
}

Resources read_resources(const std::string&) {
  MEMORYSTATUSEX memory = {};
  memory.dwLength = sizeof memory;
  GlobalMemoryStatusEx(&memory);
  const Cpus cpus = allowed_cpus();
  Resources resources = {cpus.count, cpus.fast_cores, static_cast<int64_t>(memory.ullTotalPhys)};
  apply_job_limits(resources);
  return resources;
}

std::string cpu_name() { return x86_name(); }

// A thread gets room for the registers when it first uses them.
bool grants_amx() { return true; }

void* load_library(const std::filesystem::path& absolute) {
  const DWORD flags = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
  void* library = LoadLibraryExW(std::filesystem::path(absolute).make_preferred().c_str(), nullptr, flags);
  if (!library) fail_with_last_error();
  return library;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

int64_t mapped_library_bytes(const std::filesystem::path&) { return 0; }

bool has_loaded_library(std::string_view part) {
  std::vector<HMODULE> libraries;
  DWORD bytes = sizeof(HMODULE);
  while (bytes > libraries.size() * sizeof(HMODULE)) {
    libraries.resize(bytes / sizeof(HMODULE));
    if (!K32EnumProcessModules(GetCurrentProcess(), libraries.data(), bytes, &bytes)) fail_with_last_error();
  }
  return std::ranges::any_of(libraries, [&](HMODULE library) {
    return text_of(file_of(library).filename()).find(part) != std::string::npos;
  });
}

std::filesystem::path own_library() { return file_of(kSelf); }

// Windows cannot lock a folder, and a file's lock would stop its readers. So a lock is an event that is named
// after the file's identity, and that exists while someone holds it.
intptr_t try_lock(const std::filesystem::path& path) {
  const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  const HANDLE file =
      CreateFileW(path.c_str(), 0, sharing, nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (file == INVALID_HANDLE_VALUE) fail_with_last_error();
  BY_HANDLE_FILE_INFORMATION identity = {};
  GetFileInformationByHandle(file, &identity);
  CloseHandle(file);
  const std::string name = concat("Global\\catlass_ep-", identity.dwVolumeSerialNumber, "-",
                                  identity.nFileIndexHigh, "-", identity.nFileIndexLow);
  const HANDLE event = CreateEventA(nullptr, false, false, name.c_str());
  const DWORD error = GetLastError();
  if (event && error != ERROR_ALREADY_EXISTS) return reinterpret_cast<intptr_t>(event);
  if (event) CloseHandle(event);
  // Another user's event refuses us.
  if (!event && error != ERROR_ACCESS_DENIED) fail_with_last_error();
  return kHeldElsewhere;
}

void unlock(intptr_t lock) { CloseHandle(reinterpret_cast<HANDLE>(lock)); }

}  // namespace catlass::os
