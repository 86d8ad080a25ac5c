// Uninitialized scratch memory, aligned to a cache line.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include "core/range.h"

namespace catlass {

constexpr int64_t kCacheLine = 64;

struct FreeScratch {
  size_t bytes;
  void operator()(char* data) const;
};
using Scratch = std::unique_ptr<char[], FreeScratch>;

// Each thread keeps the blocks that it freed last, up to 32 MB.
Scratch allocate_scratch(size_t bytes);

// Unlike memcpy, this takes the null pointer of an empty tensor.
inline void copy_bytes(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

template <class T>
class Buffer {
 public:
  Buffer() = default;
  // Aligning by hand lets the allocator reuse a freed block; glibc's aligned allocation fragments the heap.
  explicit Buffer(int64_t count)
      : storage_(allocate_scratch(static_cast<size_t>(checked_product(count, sizeof(T))) + kCacheLine)) {}

  T* data() const {
    const auto address = reinterpret_cast<uintptr_t>(storage_.get());
    return reinterpret_cast<T*>(storage_.get() + (-address & (kCacheLine - 1)));
  }

 private:
  Scratch storage_;
};

template <class T>
struct Part {
  T*& start;
  int64_t count;

  int64_t bytes() const { return round_up(checked_product(count, sizeof(T)), kCacheLine); }
};
template <class T>
Part(T*&, int64_t) -> Part<T>;

// One allocation for several arrays. It sets each part's start.
template <class... T>
Buffer<char> carve(Part<T>... parts) {
  Buffer<char> memory((parts.bytes() + ...));
  char* next = memory.data();
  ((parts.start = reinterpret_cast<T*>(next), next += parts.bytes()), ...);
  return memory;
}

// One private stretch for each lane of a parallel step; no two share a cache line.
template <class T>
class LaneBuffer {
 public:
  LaneBuffer(int lanes, int64_t count)
      : stride_(round_up(count, kCacheLine)), all_(checked_product(lanes, stride_)) {}

  T* operator[](int lane) const { return all_.data() + lane * stride_; }

 private:
  int64_t stride_;
  Buffer<T> all_;
};

}  // namespace catlass
