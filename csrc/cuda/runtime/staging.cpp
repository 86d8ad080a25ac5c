#include "cuda/runtime/staging.h"

#include <cstring>

#include "core/range.h"
#include "cuda/runtime/check.h"

namespace catlass::cuda {
namespace {

constexpr size_t kChunkBytes = 4 << 20;
constexpr size_t kAlignment = 128;

}  // namespace

void* Staging::add(const void* data, size_t bytes) {
  if (bytes == 0) return nullptr;
  const size_t room = round_up(bytes, kAlignment);
  auto chunk = std::ranges::find_if(chunks_, [&](const Chunk& own) { return own.used + room <= own.size; });
  if (chunk == chunks_.end()) {
    Chunk made = {nullptr, nullptr, std::max(room, kChunkBytes), 0, 0};
    chunks_.reserve(chunks_.size() + 1);
    check(cudaMallocHost(&made.pinned, made.size), "pinning memory");
    const cudaError_t error = cudaMalloc(&made.device, made.size);
    if (error != cudaSuccess) cudaFreeHost(made.pinned);
    check(error, "allocating memory for tables");
    chunk = chunks_.insert(chunks_.end(), made);
  }
  std::memcpy(static_cast<char*>(chunk->pinned) + chunk->used, data, bytes);
  chunk->used += room;
  return static_cast<char*>(chunk->device) + chunk->used - room;
}

void Staging::send(cudaStream_t stream) {
  constexpr const char* kDoing = "sending tables";
  if (!own_stream_) check(cudaStreamCreateWithFlags(&own_stream_, cudaStreamNonBlocking), kDoing);
  if (!arrived_) check(cudaEventCreateWithFlags(&arrived_, cudaEventDisableTiming), kDoing);
  for (Chunk& chunk : chunks_) {
    if (chunk.sent == chunk.used) continue;
    check(cudaMemcpyAsync(static_cast<char*>(chunk.device) + chunk.sent,
                          static_cast<char*>(chunk.pinned) + chunk.sent, chunk.used - chunk.sent,
                          cudaMemcpyHostToDevice, own_stream_),
          kDoing);
    check(cudaEventRecord(arrived_, own_stream_), kDoing);
    check(cudaStreamWaitEvent(stream, arrived_), kDoing);
    chunk.sent = chunk.used;
  }
}

void Staging::reset() {
  for (; chunks_.size() > 1; chunks_.pop_back()) {
    cudaFreeHost(chunks_.back().pinned);
    cudaFree(chunks_.back().device);
  }
  for (Chunk& chunk : chunks_) chunk.used = chunk.sent = 0;
}

size_t Staging::used() const {
  size_t bytes = 0;
  for (const Chunk& chunk : chunks_) bytes += chunk.used;
  return bytes;
}

}  // namespace catlass::cuda
