// All that we need of the operating system. linux.cpp, macos.cpp and windows.cpp each provide it, the first
// two with posix.cpp. No other file includes a system's headers.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

namespace catlass::os {

// Text is UTF-8 everywhere, which Windows does not assume of a path.
inline std::filesystem::path path_of(const std::string& text) {
  return std::u8string(text.begin(), text.end());
}
inline std::string text_of(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

// Empty if it is not set.
std::string environment_variable(const char* name);

// Memory.

enum class PageSize { kDefault, kSmall, kHuge };

// Zeros, which cost nothing until they are written. Null if there is no room. The size of page is a wish.
uint8_t* map_memory(int64_t bytes, PageSize size);
void unmap_memory(uint8_t* start, int64_t bytes);
int64_t page_bytes();
// Of whole pages. They stay usable, and read as zeros.
void give_back_pages(uint8_t* start, int64_t bytes);

// Threads and processes.

// It may return early.
void sleep_while(std::atomic<int>& word, int value);
void wake_sleeper(std::atomic<int>& word);
void call_in_forked_children(void (*function)());
// On a CPU with two kinds of core, keeps the calling thread on the fast ones.
void prefer_fast_cores();
// The handler that SIGTERM has now gets `seconds`, and then the signal kills.
void enforce_sigterm(unsigned seconds);

// The machine.

struct Resources {
  int64_t cpus;        // that the process may run on, within its container's quota
  int64_t fast_cores;  // if it also has slow ones, and otherwise 0
  int64_t memory_bytes;
};

// Asked anew each time, since a worker may pin itself. Tests give a `root` that holds /proc and /sys.
Resources read_resources(const std::string& root);
// With the family and model numbers, since a virtual machine often gives only a brand.
std::string cpu_name();

#if defined(__x86_64__)
bool grants_amx();
#elif defined(__aarch64__)
bool has_dot_product();
bool has_int8_matmul();
#endif

// Libraries. None is ever unloaded, not even this one: its threads and its static state must stay.

// It searches no folder for the file. It fails with the system's reason.
void* load_library(const std::filesystem::path& absolute);
// The bytes of a library's file that loading would map unchecked. 0 where the system checks the size itself.
int64_t mapped_library_bytes(const std::filesystem::path& path);
// Null if it has no such symbol.
void* find_symbol(void* library, const char* name);
// Whether the process has loaded a library with this text in its file's name.
bool has_loaded_library(std::string_view part);
std::filesystem::path own_library();

// Locks on a file or a folder. They stop only other such locks, and end with the process.

constexpr intptr_t kHeldElsewhere = -1;
intptr_t try_lock(const std::filesystem::path& path);
void unlock(intptr_t lock);

}  // namespace catlass::os
