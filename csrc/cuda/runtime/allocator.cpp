#include "cuda/runtime/allocator.h"

#include <bit>
#include <cstdlib>
#include <set>
#include <unordered_map>

#include "cuda/runtime/queue.h"

namespace catlass::cuda {
namespace {

struct Blocks {
  std::unordered_map<void*, int64_t> sizes;
  std::set<std::pair<int64_t, void*>> idle;
  int64_t idle_bytes = 0;
  // For compute-sanitizer, which sees an overrun only past a block's real end.
  const bool exact = std::getenv("CATLASS_EP_CUDA_EXACT_BLOCKS") != nullptr;
};

Blocks& blocks() {
  static Blocks& all = *new Blocks;
  return all;
}

// Sizes that grow step by step leave blocks that no run will ask for again.
constexpr int64_t kMostIdleBytes = int64_t{8} << 30;

// 32 sizes to each doubling.
int64_t block_size(int64_t bytes) {
  const int64_t step = std::max<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 32, 512);
  return checked_product(ceil_div(bytes, step), step);
}

void free_idle_blocks(const Turn& turn) {
  Blocks& all = blocks();
  if (all.idle.empty()) return;
  const Turn nested;  // which keeps the caller's tables
  turn->wait();
  for (const auto& [size, data] : all.idle) {
    cudaFree(data);
    all.sizes.erase(data);
  }
  all.idle.clear();
  all.idle_bytes = 0;
}

}  // namespace

void* allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (bytes < 0) fail("a tensor is too large for the GPU");
  const Turn turn;
  Blocks& all = blocks();
  const int64_t size = all.exact ? bytes : block_size(bytes);
  void* data = nullptr;
  if (const auto found = all.idle.lower_bound({size, nullptr});
      found != all.idle.end() && found->first == size) {
    data = found->second;
    all.idle.erase(found);
    all.idle_bytes -= size;
  } else {
    if (all.idle_bytes > kMostIdleBytes) free_idle_blocks(turn);
    cudaError_t error = cudaMalloc(&data, size);
    if (error == cudaErrorMemoryAllocation) {
      free_idle_blocks(turn);
      error = cudaMalloc(&data, size);
    }
    if (error == cudaErrorMemoryAllocation)
      fail("the GPU is out of memory: it has no room for ", bytes, " bytes");
    check(error, "allocating memory");
    all.sizes[data] = size;
  }
  turn->state.held_bytes += size;
  return data;
}

// These two fail only once the GPU has, which every later run reports.
void release(void* data) noexcept try {
  if (!data) return;
  const Turn turn;
  const int64_t size = blocks().sizes.at(data);
  blocks().idle.emplace(size, data);
  blocks().idle_bytes += size;
  turn->state.held_bytes -= size;
} catch (const std::exception&) {
}

void trim() noexcept try { free_idle_blocks(Turn()); } catch (const std::exception&) {
}

}  // namespace catlass::cuda
