// Brings queries, keys or values into a tile of shared memory, wherever they lie and whatever their type.
#pragma once

#include "cuda/block/attention.h"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/mma.cuh"

namespace catlass::cuda {

// Where a row's elements lie; null for a row of zeros.
struct RowStart {
  const char* front = nullptr;
  const char* tail = nullptr;
};

__device__ inline const char* from_lane(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
}

__device__ inline float load_stored(const Store& store, const char* row, int d) {
  if (store.type == DType::kInt8)
    return static_cast<int8_t>(row[d]) * widen_cache_scale(row[store.size + d / kCacheBlock]);
  return store.run_stride ? load_float(row + d / Heads::kRun * store.run_stride, store.type, d % Heads::kRun)
                          : load_float(row, store.type, d);
}

// A group of four warps fills a tile of kRows by kWidth.
template <DType type, int kRows, int kWidth>
struct TileLoader {
  static constexpr int kWarpRows = kRows / 4, kChunks = kWidth / Chunk::kSize;

  // The row whose start this thread must give.
  __device__ static int own_row() {
    return threadIdx.x % kGroupThreads / kWarp * kWarpRows + lane() % kWarpRows;
  }

  // From element `first` on. Every thread arrives at `full`.
  __device__ static void load(char* tile, const Store& front, const Store* tail, RowStart start, int first,
                              Barrier& full) {
    const bool has_tail = tail && tail->size;
    if (!front.is_direct || (has_tail && !tail->is_direct)) {
      for_each_chunk(start, has_tail, [&](uint32_t place, RowStart row, int d) {
        if (row.front && front.type == DType::kFloat32 && !front.run_stride && !has_tail) {
          const Chunk chunk = Chunk::load(row.front, DType::kFloat32, first + d, front.size - first - d);
          *reinterpret_cast<uint4*>(tile + place) = chunk.narrowed<type>();
          return;
        }
#pragma unroll 1
        for (int i = 0; i < Chunk::kSize; ++i) {
          const int own = first + d + i, past = own - front.size;
          const bool real = row.front && past < (has_tail ? tail->size : 0);
          store_float(tile + place, type, i,
                      real ? load_stored(past < 0 ? front : *tail, past < 0 ? row.front : row.tail,
                                         past < 0 ? own : past)
                           : 0.0f);
        }
      });
      fence_async();
      return full.arrive();
    }
    if (has_tail || front.run_stride || front.size - first < kWidth ||
        !copy_evenly(tile, start.front, first)) {
      for_each_chunk(start, has_tail, [&](uint32_t place, RowStart row, int d) {
        const int own = first + d, past = own - front.size;
        const bool real = row.front && past < (has_tail ? tail->size : 0);
        const char* from = past >= 0 ? row.tail + 2 * past
                           : front.run_stride
                               ? row.front + own / Heads::kRun * front.run_stride + own % Heads::kRun * 2
                               : row.front + 2 * own;
        copy_16(shared_address(tile) + place, real ? from : nullptr, real);
      });
    }
    full.arrive_after_copies();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int top() { return threadIdx.x % kGroupThreads / kWarp * kWarpRows; }

  template <class Visit>
  __device__ static void for_each_chunk(RowStart start, bool has_tail, Visit visit) {
#pragma unroll 1
    for (int index = lane(); index < kWarpRows * kChunks; index += kWarp) {
      const int row = index / kChunks, chunk = index % kChunks;
      visit(swizzled(kRows, top() + row, chunk),
            {from_lane(start.front, row), has_tail ? from_lane(start.tail, row) : nullptr},
            chunk * Chunk::kSize);
    }
  }

  // The usual case, in few instructions: the warp's rows are all there, at equal distances.
  __device__ static bool copy_evenly(char* tile, const char* start, int first) {
    if constexpr (kWarp % kChunks != 0) {
      return false;
    } else {
      const char* from = from_lane(start, 0);
      const int64_t distance = from_lane(start, 1) - from;
      if (!__all_sync(kAllLanes, start && start == from + lane() % kWarpRows * distance)) return false;
      constexpr int kAtOnce = kWarp / kChunks;
      const int row = lane() / kChunks, chunk = lane() % kChunks;
      from += row * distance + 2 * first + 16 * chunk;
      const uint32_t to = shared_address(tile) + top() * kRowBytes;
#pragma unroll
      for (int i = 0; i < kWarpRows; i += kAtOnce, from += kAtOnce * distance)
        copy_16(to + i / 8 * 8 * kRowBytes + swizzled(kRows, i % 8 + row, chunk), from);
      return true;
    }
  }
};

}  // namespace catlass::cuda
