// The GPU's memory. Released blocks are kept, and a run that repeats another gets the same addresses.
#pragma once

#include <cstdint>
#include <memory>

namespace catlass::cuda {

void* allocate(int64_t bytes);
void release(void* data) noexcept;
// Gives the released blocks back to the driver.
void trim() noexcept;

// Kernels that are queued already may go on using it after its end.
template <class T = void>
std::shared_ptr<T> scratch(int64_t bytes) {
  return {static_cast<T*>(allocate(bytes)), release};
}

}  // namespace catlass::cuda
