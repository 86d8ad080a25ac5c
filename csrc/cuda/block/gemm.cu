// Pairs of blocks walk over tiles of 256 x 256, and each loads half of B for both. In a block, one thread
// drives the copy engine and two groups of warps the tensor cores.
#include <cuda.h>

#include "cuda/block/gemm.h"
#include "cuda/epilogue/tile_store.cuh"
#include "cuda/tile/mma.cuh"

namespace catlass::cuda {
namespace {

constexpr int kBox = 128;  // lines in one copy, and a block's rows
constexpr int kTile = 2 * kBox;
constexpr int kBoxBytes = kBox * kRowBytes;
constexpr int kStages = 4;
constexpr int kWorkWarps = 8;
// Tiles go down a band of this many before they go across, so that the band's rows stay in the L2 cache.
constexpr int kBand = 16;

struct Problem {
  CUtensorMap a, b;
  const float *a_scale, *b_scale, *bias;
  void* y;
  int64_t ldy;
  int m, n, steps;
  int first_tile, end_tile;
};

struct Problems {
  const Problem* list;
  int tiles;
  DType y_type;
  int y_bytes;
  int unused = 0;
};

struct Shared {
  char stages[kStages][3 * kBoxBytes];
  char passes[kWorkWarps][kPassBytes];
  float2 by_column[2][kTile];
  Barrier full[kStages], empty[kStages];
};

// Calls visit(problem, row, column) with the corner of each tile of this block's.
template <class Visit>
__device__ void for_each_tile(const Problems& p, Visit visit) {
  const Problem* problem = p.list;
  for (int tile = blockIdx.x / 2; tile < p.tiles; tile += gridDim.x / 2) {
    while (tile >= problem->end_tile) ++problem;
    const int down = (problem->m + kTile - 1) / kTile, in_band = kBand * ((problem->n + kTile - 1) / kTile);
    const int index = tile - problem->first_tile, top = index / in_band * kBand,
              height = min(kBand, down - top);
    visit(*problem, (top + index % in_band % height) * kTile + blockIdx.x % 2 * kBox,
          index % in_band / height * kTile);
  }
}

__device__ void produce(const Problems& p, Shared& shared) {
  const int twin = blockIdx.x % 2;
  const Problem* acquired = nullptr;
  unsigned turn = 0;
  for_each_tile(p, [&](const Problem& problem, int row, int column) {
    if (acquired != &problem) {
      acquire_map(&problem.a);
      acquire_map(&problem.b);
      acquired = &problem;
    }
    for (int step = 0, steps = problem.steps; step < steps; ++step, ++turn) {
      Barrier& full = shared.full[turn % kStages];
      const uint32_t stage = shared_address(shared.stages[turn % kStages]);
      shared.empty[turn % kStages].wait(turn / kStages - 1);
      full.arrive_and_expect(3 * kBoxBytes);
      copy_box(stage, &problem.a, step * kRowBytes, row, full);
      copy_box_to_pair(stage + (1 + twin) * kBoxBytes, &problem.b, step * kRowBytes, column + twin * kBox,
                       full);
    }
  });
}

template <DType type, class Sum>
__device__ void add_steps(Sum (&sums)[kTile / 2], Shared& shared, int group, int steps, unsigned& turn) {
  const auto release = [&](unsigned used) {
    if (threadIdx.x % kWarp < 2) shared.empty[used % kStages].arrive_at(threadIdx.x % kWarp);
  };
  for (int step = 0; step < steps; ++step, ++turn) {
    const uint32_t stage = uniform(shared_address(shared.stages[turn % kStages]));
    const uint64_t a = describe_tile(stage + group * kGroupRows * kRowBytes),
                   b = describe_tile(stage + kBoxBytes);
    shared.full[turn % kStages].wait(turn / kStages);
    if constexpr (type == DType::kFloat8E4M3) {
      // The tensor cores keep only some 14 bits of a sum of fp8 products, so each step starts a new one.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float part[kBox / 2];
        begin_products();
#pragma unroll
        for (int byte = 0; byte < kRowBytes; byte += kDepthBytes)
          multiply<type>(part, a + byte / 16, b + (half * kBoxBytes + byte) / 16, byte > 0);
        commit_products();
        wait_for_products<0>();
        pin(part);
        if (half == 1) release(turn);
#pragma unroll
        for (int i = 0; i < kBox / 2; ++i) sums[half * kBox / 2 + i] += part[i];
        pin(sums);
      }
    } else {
      pin(sums);
      begin_products();
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kDepthBytes)
        multiply<type>(sums, a + byte / 16, b + byte / 16, true);
      commit_products();
      wait_for_products<1>();
      if (step > 0) release(turn - 1);
    }
  }
  if constexpr (type != DType::kFloat8E4M3) {
    wait_for_products<0>();
    pin(sums);
    if (steps > 0) release(turn - 1);
  }
}

template <DType type>
__device__ void consume(const Problems& p, Shared& shared, int group) {
  const int thread = threadIdx.x % kGroupThreads, warp = group * 4 + thread / kWarp;
  unsigned turn = 0;
  for_each_tile(p, [&](const Problem& problem, int row, int column) {
    row += 16 * warp;
    // Read ahead of the products, which hide the wait.
    float2 by_column[2];
    float by_row[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own_column = min(column + i * kGroupThreads + thread, problem.n - 1);
      by_column[i] = {problem.b_scale ? problem.b_scale[own_column] : 1.0f,
                      problem.bias ? problem.bias[own_column] : 0.0f};
      by_row[i] =
          problem.a_scale ? problem.a_scale[min(row + thread % kWarp / 4 + 8 * i, problem.m - 1)] : 1.0f;
    }
    std::conditional_t<type == DType::kInt8, int, float> sums[kTile / 2] = {};
    add_steps<type>(sums, shared, group, uniform(problem.steps), turn);
    const TileStore store = {static_cast<char*>(problem.y) + (row * problem.ldy + column) * p.y_bytes,
                             problem.ldy,
                             problem.m - row,
                             problem.n - column,
                             shared.by_column[group],
                             {by_row[0], by_row[1]}};
    sync_named(1 + group, kGroupThreads);
    for (int i = 0; i < 2; ++i) shared.by_column[group][i * kGroupThreads + thread] = by_column[i];
    sync_named(1 + group, kGroupThreads);
    store.run(sums, p.y_type, shared.passes[warp]);
  });
}

template <DType type>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kGroupThreads, 1)
    gemm(const __grid_constant__ Problems p) {
  extern __shared__ char unaligned[];
  Shared& shared = *reinterpret_cast<Shared*>(unaligned + -shared_address(unaligned) % kTileAlignment);
  allow_next();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(2 * kWorkWarps);
    fence_async();
  }
  sync_cluster();
  await_previous();
  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == 2) {
    give_up_registers<40>();
    if (threadIdx.x % kGroupThreads == 0) produce(p, shared);
    __syncwarp();
    // Neither block may leave while the other can still reach its barriers.
    sync_cluster();
  } else {
    take_registers<232>();
    consume<type>(p, shared, group);
    sync_cluster();
  }
}

CUtensorMap map_of(const Lines& lines, int64_t depth_bytes) {
  static const auto encode = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
          "asking the driver for tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  CUtensorMap map = {};
  if (depth_bytes == 0) return map;
  const cuuint64_t sizes[] = {cuuint64_t(depth_bytes), cuuint64_t(lines.count)}, pitch = lines.pitch;
  const cuuint32_t box[] = {kRowBytes, kBox}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(lines.data), sizes, &pitch, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail("the driver refused a matrix of ", lines.count, " x ", depth_bytes, " bytes, with error ",
         int{result});
  return map;
}

}  // namespace

void run_gemms(const Turn& turn, std::span<const Gemm> gemms, DType type, DType y_type) {
  // The driver's own functions need a context, which a new thread lacks.
  check(cudaSetDevice(0), "choosing the GPU");
  std::vector<Problem> problems;
  int tiles = 0;
  for (const Gemm& own : gemms) {
    const int64_t count = ceil_div(own.a.count, kTile) * ceil_div(own.b.count, kTile);
    if (count == 0) continue;
    problems.push_back({map_of(own.a, own.depth_bytes), map_of(own.b, own.depth_bytes), own.a_scale,
                        own.b_scale, own.bias, own.y, own.ldy, small(own.a.count, "rows"),
                        small(own.b.count, "columns"),
                        static_cast<int>(ceil_div(small(own.depth_bytes, "bytes in a row"), kRowBytes)),
                        tiles, small(tiles + count, "tiles")});
    tiles = problems.back().end_tile;
  }
  const auto kernel = type == DType::kFloat16    ? gemm<DType::kFloat16>
                      : type == DType::kBfloat16 ? gemm<DType::kBfloat16>
                      : type == DType::kInt8     ? gemm<DType::kInt8>
                                                 : gemm<DType::kFloat8E4M3>;
  turn.launch(kernel, 2 * std::min(tiles, turn->multiprocessors / 2), 3 * kGroupThreads,
              sizeof(Shared) + kTileAlignment,
              Problems{turn.stage(problems), tiles, y_type, static_cast<int>(size_of(y_type))});
}

}  // namespace catlass::cuda
