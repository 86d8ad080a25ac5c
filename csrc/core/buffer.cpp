#include "core/buffer.h"

#include <array>

namespace catlass {
namespace {

// A sanitizer must see each block's true size and end.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr size_t kMostKeptBytes = 0;
#else
constexpr size_t kMostKeptBytes = 32 << 20;
#endif

// Kernels ask for the same scratch memory in every run. The allocator would give a large block back to the
// system, which must then clear it again page by page.
struct Kept {
  struct Block {
    char* data;
    size_t bytes;
  };

  void remove(size_t index) {
    bytes -= blocks[index].bytes;
    std::copy(blocks.begin() + index + 1, blocks.begin() + count--, blocks.begin() + index);
  }
  void drop_oldest() { delete[] blocks[0].data, remove(0); }

  std::array<Block, 24> blocks;  // the last one freed is last
  size_t count, bytes;
  bool is_closed;
};

// It has no destructor, so a buffer that outlives its thread's other objects can still ask it.
thread_local Kept kept;

struct Closer {
  ~Closer() {
    kept.is_closed = true;
    while (kept.count) kept.drop_oldest();
  }
};

}  // namespace

Scratch allocate_scratch(size_t bytes) {
  Kept& own = kept;
  for (size_t index = own.count; index-- > 0;) {
    const Kept::Block block = own.blocks[index];
    if (block.bytes >= bytes && block.bytes / 2 <= bytes)
      return own.remove(index), Scratch(block.data, {block.bytes});
  }
  // The throwing form would end the process under AddressSanitizer.
  char* data = new (std::nothrow) char[bytes];
  return data ? Scratch(data, {bytes}) : throw std::bad_alloc();
}

void FreeScratch::operator()(char* data) const {
  Kept& own = kept;
  if (own.is_closed || bytes > kMostKeptBytes) return delete[] data;
  thread_local Closer closer;
  while (own.count == own.blocks.size() || own.bytes + bytes > kMostKeptBytes) own.drop_oldest();
  own.blocks[own.count++] = {data, bytes};
  own.bytes += bytes;
}

}  // namespace catlass
