// Preloaded by run_sanitized.py: a failed allocation throws, where AddressSanitizer would end the process.
#include <new>

namespace {

void* or_throw(void* memory) { return memory ? memory : throw std::bad_alloc(); }

}  // namespace

void* operator new(std::size_t bytes) { return or_throw(operator new(bytes, std::nothrow)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return or_throw(operator new(bytes, alignment, std::nothrow));
}
