// Flash attention for prefill and decode alike. One group of warps loads, and one or two multiply. Each of
// those weighs one tile's scores while the tensor cores sum the values of the tile before. A block claims job
// after job, so that it loads for the next while it finishes the last.
#include "cuda/block/attention_loader.cuh"
#include "cuda/runtime/allocator.h"
#include "cuda/tile/softmax.cuh"

namespace catlass::cuda {
namespace {

struct Flashing : Attending {
  const WorkItem* items;
  float* partials;  // [partial][key head][row], each the values and then the logarithm of their weight
  int* claimed;     // jobs, beyond the first of each block
  int64_t jobs;     // one for each slice of each key head of each item
  int slices, partial_rows;
  float scale, softcap;

  // Even, so that pairs stay aligned.
  __host__ __device__ int partial_pitch() const { return stores[kV].size / 2 * 2 + 2; }
  __device__ float* partial(int index, int head, int row) const {
    return partials + ((int64_t{index} * kv_heads + head) * partial_rows + row) * partial_pitch();
  }
  __device__ char* row_of(int store, const SequenceInfo& sequence, int head, int row) const {
    return sequence.starts[store] + stores[store].offset(head * group + row % group, row / group);
  }
};

template <DType type, int kShape>
struct Flash {
  static constexpr int kDepth = kFlashShapes[kShape].depth, kWidth = kFlashShapes[kShape].width;
  static constexpr int kKeys = kFlashShapes[kShape].keys, kRows = kFlashShapes[kShape].rows;
  static constexpr int kStages = kDepth <= 128 ? 3 : 2;
  static constexpr int kGroups = kRows / kGroupRows, kThreads = (kGroups + 1) * kGroupThreads;

  struct Shared {
    char q[kRows * kDepth * 2];
    char k[kStages][kKeys * kDepth * 2];
    char v[kStages][kKeys * kWidth * 2];
    Barrier q_full, k_full[kStages], v_full[kStages], q_empty, k_empty[kStages], v_empty[kStages];
    Barrier announced[2];
    unsigned next_jobs[2];
  };

  const Flashing& p;
  Shared& shared;
  const WorkItem item;
  const SequenceInfo& sequence;
  const int head, first_value;
  const int rows;                            // of the sequence's, from the item's first on
  const int tiles;                           // at least one
  const unsigned jobs_before, tiles_before;  // of this block's

  // One thread of the block `claims`. It cannot get two jobs ahead of another, since Q has one place.
  template <class Visit>
  __device__ static void for_each_job(const Flashing& p, Shared& shared, bool claims, Visit visit) {
    for (unsigned job = blockIdx.x, round = 0, tiles = 0; job < p.jobs; ++round) {
      const WorkItem item = p.items[job / p.slices / p.kv_heads];
      const SequenceInfo& sequence = p.sequences[item.sequence];
      const Flash own = {p,
                         shared,
                         item,
                         sequence,
                         static_cast<int>(job / p.slices % p.kv_heads),
                         static_cast<int>(job % p.slices * kWidth),
                         uniform(sequence.tokens * p.group - item.first_row),
                         uniform(max(1, (item.end - item.begin + kKeys - 1) / kKeys)),
                         round,
                         tiles};
      visit(own);
      tiles += own.tiles;
      if (claims) {
        shared.next_jobs[round % 2] = gridDim.x + atomicAdd(p.claimed, 1);
        shared.announced[round % 2].arrive();
      }
      shared.announced[round % 2].wait(round / 2);
      job = uniform(shared.next_jobs[round % 2]);
    }
  }

  __device__ unsigned stage(int tile) const { return (tiles_before + tile) % kStages; }
  __device__ int round(int tile) const { return (tiles_before + tile) / kStages; }

  __device__ void produce() const {
    using Keys = TileLoader<type, kKeys, kDepth>;
    const auto slot_in = [&](int tile) {
      const int key = item.begin + tile * kKeys + Keys::own_row();
      return key < item.end ? sequence.slot(p.pages, key) : -1;
    };
    const auto start_of = [&](int store, int slot) -> const char* {
      return slot < 0 ? nullptr : sequence.starts[store] + p.stores[store].offset(head, slot);
    };
    int slot = slot_in(0), earlier = -1;
    await_previous();
    // Values run a tile behind the keys, as they are used.
    for (int tile = 0; tile <= tiles; ++tile) {
      const int later = slot_in(tile + 1);
      if (tile < tiles) {
        const RowStart key = {start_of(kK, slot), p.stores[kKTail].size ? start_of(kKTail, slot) : nullptr};
        shared.k_empty[stage(tile)].wait(round(tile) - 1);
        Keys::load(shared.k[stage(tile)], p.stores[kK], &p.stores[kKTail], key, 0,
                   shared.k_full[stage(tile)]);
      }
      if (const int last = tile - 1; last >= 0) {
        const RowStart value = {start_of(kV, earlier)};
        shared.v_empty[stage(last)].wait(round(last) - 1);
        TileLoader<type, kKeys, kWidth>::load(shared.v[stage(last)], p.stores[kV], nullptr, value,
                                              first_value, shared.v_full[stage(last)]);
      } else {
        load_queries();
      }
      earlier = slot;
      slot = later;
    }
  }

  __device__ void load_queries() const {
    using Queries = TileLoader<type, kRows, kDepth>;
    RowStart query;
    if (const int row = Queries::own_row(); row < rows)
      query = {p.row_of(kQ, sequence, head, item.first_row + row),
               p.row_of(kQTail, sequence, head, item.first_row + row)};
    shared.q_empty.wait(jobs_before - 1);
    Queries::load(shared.q, p.stores[kQ], &p.stores[kQTail], query, 0, shared.q_full);
  }

  __device__ void start_scores(float (&scores)[kKeys / 2], int group, int tile) const {
    const uint64_t q = describe_tile(shared_address(shared.q) + group * kGroupRows * kRowBytes);
    const uint64_t k = describe_tile(shared_address(shared.k[stage(tile)]));
    begin_products();
#pragma unroll
    for (int byte = 0; byte < 2 * kDepth; byte += kDepthBytes) {
      const int across = byte / kRowBytes * kRowBytes, along = byte % kRowBytes;
      multiply<type>(scores, q + (across * kRows + along) / 16, k + (across * kKeys + along) / 16, byte > 0);
    }
    commit_products();
  }

  __device__ void start_values(float (&sums)[kWidth / 2], uint32_t (&weights)[kKeys / 4], int tile) const {
    const uint64_t v = describe_tile(shared_address(shared.v[stage(tile)]), kKeys * kRowBytes);
    begin_products();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      multiply_held<type>(sums, weights + key / 4, v + key * kRowBytes / 16);
    commit_products();
  }

  __device__ void consume(int group, bool alternates) const {
    const int first_row =
        group * kGroupRows + threadIdx.x % kGroupThreads / kWarp * 16 + threadIdx.x % kWarp / 4;
    int2 seen[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row + 8 * half >= rows) continue;
      const TokenInfo token =
          p.tokens[sequence.first_token + (item.first_row + first_row + 8 * half) / p.group];
      seen[half] = {token.begin - item.begin, min(token.end, item.end) - item.begin};
    }
    float scores[kKeys / 2], sums[kWidth / 2] = {};
    uint32_t weights[kKeys / 4];
    Softmax softmax(p.scale, p.softcap);
    // For the keys of this tile, and the values of the one before.
    const auto await = [&](int tile) {
      if (tile < tiles) shared.k_full[stage(tile)].wait(round(tile));
      if (tile > 0) shared.v_full[stage(tile - 1)].wait(round(tile - 1));
      fence_async();
    };
    const auto release = [](Barrier& empty, bool now = true) {
      if (threadIdx.x % kWarp == 0 && now) empty.arrive();
    };
    const auto weigh = [&](int tile) {
      pin(scores);
      release(shared.k_empty[stage(tile)]);
      release(shared.q_empty, tile + 1 == tiles);
      const int passed = tile * kKeys, key = item.begin + passed;
      softmax.weigh(scores, key < item.clear_begin || key + kKeys > item.clear_end,
                    {{seen[0].x - passed, seen[0].y - passed}, {seen[1].x - passed, seen[1].y - passed}});
    };
    const auto narrow = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) weights[i] = pack_pair<type>(scores[2 * i], scores[2 * i + 1]);
      pin(weights);
      pin(sums);
    };

    // Two groups take turns at the tensor cores, so that one's softmax hides behind the other's products.
    if (alternates && group == 1 && tiles > 1) arrive_named(1, 2 * kGroupThreads);
    await_previous();
    shared.q_full.wait(jobs_before);
    await(0);
    start_scores(scores, group, 0);
    wait_for_products<0>();
    weigh(0);
    narrow();
    await(1);
    for (int tile = 1; tile < tiles; ++tile) {
      if (alternates) sync_named(1 + group, 2 * kGroupThreads);
      start_scores(scores, group, tile);
      start_values(sums, weights, tile - 1);
      if (alternates && (group == 0 || tile + 1 < tiles)) arrive_named(2 - group, 2 * kGroupThreads);
      wait_for_products<1>();
      weigh(tile);
      pin(scores);
      // Its branches also keep the assembler from moving the next wait ahead of the softmax.
      await(tile + 1);
      wait_for_products<0>();
      pin(sums);
      pin(weights);
      release(shared.v_empty[stage(tile - 1)]);
      softmax.rescale(sums);
      narrow();
    }
    start_values(sums, weights, tiles - 1);
    wait_for_products<0>();
    pin(sums);
    release(shared.v_empty[stage(tiles - 1)]);
#pragma unroll
    for (int half = 0; half < 2; ++half) store(sums, half, first_row + 8 * half, softmax.close(half));
  }

  __device__ void store(const float (&sums)[kWidth / 2], int half, int row, float2 closed) const {
    if (row >= rows) return;
    const bool is_whole = item.partial < 0;
    const int size = p.stores[kV].size, first = first_value + threadIdx.x % 4 * 2;
    void* to = is_whole ? static_cast<void*>(p.row_of(kY, sequence, head, item.first_row + row))
                        : p.partial(item.partial, head, row);
    if (!is_whole && first == 0) static_cast<float*>(to)[size] = closed.y;
    const DType to_type = is_whole ? p.stores[kY].type : DType::kFloat32;
    const auto for_each_pair = [&](auto write) {
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        if (first + 8 * j < size)
          write(first + 8 * j, sums[4 * j + 2 * half] * closed.x, sums[4 * j + 2 * half + 1] * closed.x);
      }
    };
    if (size % 2 == 0 && to_type == DType::kFloat32 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
      for_each_pair([&](int d, float low, float high) { static_cast<float2*>(to)[d / 2] = {low, high}; });
    } else if (size % 2 == 0 && to_type == type && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
      for_each_pair([&](int d, float low, float high) {
        static_cast<uint32_t*>(to)[d / 2] = pack_pair<type>(low, high);
      });
    } else {
      for_each_pair([&](int d, float low, float high) {
        store_float(to, to_type, d, low);
        if (d + 1 < size) store_float(to, to_type, d + 1, high);
      });
    }
  }
};

template <DType type, int kShape>
__global__ void __launch_bounds__(Flash<type, kShape>::kThreads, 1)
    attend(const __grid_constant__ Flashing p) {
  using Block = Flash<type, kShape>;
  extern __shared__ char unaligned[];
  auto& shared =
      *reinterpret_cast<typename Block::Shared*>(unaligned + -shared_address(unaligned) % kTileAlignment);
  allow_next();
  const int groups = p.partial_rows > kGroupRows ? Block::kGroups : 1,
            group = uniform(threadIdx.x / kGroupThreads);
  if (threadIdx.x == 0) {
    shared.q_full.init(kGroupThreads);
    shared.q_empty.init(4 * groups);
    for (Barrier& barrier : shared.announced) barrier.init(1);
    for (int stage = 0; stage < Block::kStages; ++stage) {
      shared.k_full[stage].init(kGroupThreads);
      shared.v_full[stage].init(kGroupThreads);
      shared.k_empty[stage].init(4 * groups);
      shared.v_empty[stage].init(4 * groups);
    }
  }
  __syncthreads();
  if (group == Block::kGroups) {
    if constexpr (Block::kGroups > 1) give_up_registers<72>();
    Block::for_each_job(p, shared, threadIdx.x % kGroupThreads == 0, [](const Block& job) { job.produce(); });
    wait_for_copies();
  } else {
    if constexpr (Block::kGroups > 1) take_registers<216>();
    if (group < groups)
      Block::for_each_job(p, shared, false, [&](const Block& job) { job.consume(group, groups > 1); });
  }
}

// A block for each row of each key head of each split.
__global__ void merge_row(const __grid_constant__ Flashing p) {
  allow_next();
  const int row = blockIdx.x % p.partial_rows, head = blockIdx.x / p.partial_rows % p.kv_heads,
            size = p.stores[kV].size;
  const WorkItem item = p.items[blockIdx.x / p.partial_rows / p.kv_heads];
  const SequenceInfo& sequence = p.sequences[item.sequence];
  const bool is_real = item.first_row + row < sequence.tokens * p.group;
  char* y = p.row_of(kY, sequence, head, item.first_row + row);
  await_previous();
  if (!is_real) return;
  float top = -INFINITY;
  for (int piece = threadIdx.x % kWarp; piece < item.pieces; piece += kWarp)
    top = fmaxf(top, p.partial(item.partial + piece, head, row)[size]);
  top = across_lanes<Largest>(top);
  for (int d = threadIdx.x; d < size; d += blockDim.x) {
    float sum = 0, total = 0;
#pragma unroll 8
    for (int piece = 0; piece < item.pieces; ++piece) {
      const float* partial = p.partial(item.partial + piece, head, row);
      const float weight = fast_exp2(partial[size] - (top == -INFINITY ? 0.0f : top));
      sum += weight * partial[d];
      total += weight;
    }
    store_float(y, p.stores[kY].type, d, total == 0 ? 0.0f : sum / total);
  }
}

template <DType type, int kShape = 0>
void launch_shape(const Turn& turn, const Work& work, const Flashing& p) {
  using Block = Flash<type, kShape>;
  if (work.shape == kShape) {
    turn.launch(attend<type, kShape>, std::min<int64_t>(p.jobs, turn->multiprocessors), Block::kThreads,
                sizeof(typename Block::Shared) + kTileAlignment, p);
  } else if constexpr (kShape + 1 < std::size(kFlashShapes)) {
    launch_shape<type, kShape + 1>(turn, work, p);
  }
}

}  // namespace

void flash_attention(const Turn& turn, const Attending& attending, const Work& work, DType type, float scale,
                     float softcap) {
  const int none = 0,
            jobs = small(std::ssize(work.items) * attending.kv_heads * work.slices, "tiles of queries");
  int* claimed = static_cast<int*>(turn->stage(&none, sizeof none));
  Flashing p = {attending,   turn.stage(work.items), nullptr, claimed, jobs,
                work.slices, work.partial_rows,      scale,   softcap};
  const int64_t partial_rows = int64_t{p.kv_heads} * p.partial_rows;
  const auto partials = scratch<float>(work.partials * partial_rows * p.partial_pitch() * sizeof(float));
  p.partials = partials.get();
  type == DType::kFloat16 ? launch_shape<DType::kFloat16>(turn, work, p)
                          : launch_shape<DType::kBfloat16>(turn, work, p);
  p.items = turn.stage(work.merges);
  turn.launch(merge_row, std::ssize(work.merges) * partial_rows, threads_for(p.stores[kV].size, 256), 0, p);
}

}  // namespace catlass::cuda
