// Preloaded by test_out_of_memory.py: makes one of the plugin's own allocations fail.
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

namespace {

std::atomic<long> left = -1;

void* allocate(size_t bytes, void* caller) {
  Dl_info place;
  const bool is_ours = left >= 0 && dladdr(caller, &place) && std::strstr(place.dli_fname, "libcatlass_ep");
  return is_ours && left-- == 0 ? nullptr : std::malloc(bytes ? bytes : 1);
}

void* or_throw(void* memory) { return memory ? memory : throw std::bad_alloc(); }

}  // namespace

// Lets `count` allocations through and fails the next; -1 fails none. Returns whether the last one failed.
extern "C" int fail_after(long count) { return left.exchange(count) < 0; }

void* operator new(size_t bytes) { return or_throw(allocate(bytes, __builtin_return_address(0))); }
void* operator new[](size_t bytes, const std::nothrow_t&) noexcept {
  return allocate(bytes, __builtin_return_address(0));
}
