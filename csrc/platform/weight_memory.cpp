#include "platform/weight_memory.h"

#include <mutex>

#include "core/buffer.h"
#include "platform/system.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kChunkBytes = 64 << 20;

// A mapping that is dealt out from the front, and unmapped when its last weight is gone.
class Chunk {
 public:
  explicit Chunk(int64_t bytes) : size_(bytes + kHugePage) {
    start_ = os::map_memory(size_, os::PageSize::kHuge);
    if (!start_) throw std::bad_alloc();
    used_ = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start_) & (kHugePage - 1));
  }
  Chunk(const Chunk&) = delete;
  ~Chunk() { os::unmap_memory(start_, size_); }

  bool has_room(int64_t bytes) const { return used_ + bytes <= size_; }
  uint8_t* take(int64_t bytes) {
    used_ += bytes;
    return start_ + used_ - bytes;
  }

 private:
  int64_t size_;
  int64_t used_;
  uint8_t* start_;
};

}  // namespace

std::shared_ptr<uint8_t> allocate_weight(int64_t bytes, Lifetime lifetime) {
  if (lifetime == Lifetime::kOneRun) {
    const auto buffer = std::make_shared<Buffer<uint8_t>>(bytes);
    return {buffer, buffer->data()};
  }
  static std::mutex mutex;
  static std::weak_ptr<Chunk> current;
  const std::lock_guard lock(mutex);
  bytes = round_up(bytes, kCacheLine);
  std::shared_ptr<Chunk> chunk = current.lock();
  if (!chunk || !chunk->has_room(bytes))
    current = chunk = std::make_shared<Chunk>(std::max(bytes, kChunkBytes));
  return {chunk, chunk->take(bytes)};
}

}  // namespace catlass::cpu
