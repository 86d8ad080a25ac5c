// What Linux and macOS have in common.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "platform/system.h"

namespace catlass::os {

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

void unmap_memory(uint8_t* start, int64_t bytes) { munmap(start, bytes); }
int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

void sleep_while(std::atomic<int>& word, int value) { word.wait(value); }
void wake_sleeper(std::atomic<int>& word) { word.notify_one(); }
void call_in_forked_children(void (*function)()) { pthread_atfork(nullptr, nullptr, function); }

// Python runs its handler only when native code returns, and no Python thread can help while that code holds
// the interpreter's lock.
void enforce_sigterm(unsigned seconds) {
  static struct sigaction pythons;
  static unsigned grace;
  grace = seconds;
  sigaction(SIGTERM, nullptr, &pythons);
  struct sigaction ours = pythons;
  ours.sa_handler = [](int number) {
    signal(SIGALRM, [](int) { signal(SIGTERM, SIG_DFL), kill(getpid(), SIGTERM); });
    // A repeated signal must not put the end off.
    if (const unsigned left = alarm(grace)) alarm(left);
    pythons.sa_handler(number);
  };
  sigaction(SIGTERM, &ours, nullptr);
}

void* load_library(const std::filesystem::path& absolute) {
  void* library = dlopen(absolute.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(dlerror());
  return library;
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::filesystem::path own_library() {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&own_library), &self);
  return self.dli_fname ? self.dli_fname : "";
}

intptr_t try_lock(const std::filesystem::path& path) {
  // Over NFS, only a writer may lock a file.
  const int file = open(path.c_str(), O_CLOEXEC | (is_directory(path) ? O_RDONLY : O_WRONLY));
  if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) == 0) return file;
  const int error = errno;
  if (file >= 0) close(file);
  if (error != EWOULDBLOCK) fail(std::strerror(error));
  return kHeldElsewhere;
}

void unlock(intptr_t lock) { close(static_cast<int>(lock)); }

}  // namespace catlass::os
