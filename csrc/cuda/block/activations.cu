#include "cuda/block/activations.h"
#include "cuda/block/weight.h"
#include "cuda/runtime/allocator.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

constexpr int kStepChunks = kRecordDepth / Chunk::kSize;
constexpr int kTop = 14;
constexpr int kThreads = 512;
// Chunks that a thread keeps between the two passes.
constexpr int kHeld = 4;

struct Narrowing {
  const void* x;
  uint4* halves;
  float* factors;
  DType type;
  int k, steps;
  int64_t rotates;
  float alpha;
  Activations::Order order;
};

__global__ void __launch_bounds__(kThreads) narrow_row(Narrowing p) {
  take_over();
  const int64_t row = blockIdx.x;
  const int chunks = p.steps * kStepChunks, rest = threadIdx.x + kHeld * blockDim.x;
  const auto load = [&](int chunk) {
    Chunk values = Chunk::load(p.x, p.type, row * p.k + chunk * Chunk::kSize, p.k - chunk * Chunk::kSize);
    if (p.rotates) values.rotate();
    return values;
  };
  float largest = 0;
  const auto measure = [&](const Chunk& chunk) {
#pragma unroll
    for (const float value : chunk.values) largest = fmaxf(largest, fabsf(value));
  };
  Chunk held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (threadIdx.x + i * blockDim.x < chunks) held[i] = load(threadIdx.x + i * blockDim.x);
  }
#pragma unroll
  for (const Chunk& chunk : held) measure(chunk);
  for (int chunk = rest; chunk < chunks; chunk += blockDim.x) measure(load(chunk));
  const float factor = normalizer(across_block<Largest>(largest), kTop);
  if (threadIdx.x == 0) p.factors[row] = p.alpha / factor;

  const auto store = [&](int chunk, const Chunk& values) {
    const int64_t record = row / kTokenBlock * p.steps + chunk / kStepChunks;
    const int64_t for_lanes =
        (record * 4 + chunk % 4) * kWarp + row % kTokenBlock * 4 + chunk % kStepChunks / 4;
    p.halves[p.order == Activations::Order::kRows ? row * chunks + chunk : for_lanes] =
        values.narrowed<DType::kFloat16>(factor);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (threadIdx.x + i * blockDim.x < chunks) store(threadIdx.x + i * blockDim.x, held[i]);
  }
  for (int chunk = rest; chunk < chunks; chunk += blockDim.x) store(chunk, load(chunk));
}

}  // namespace

Activations::Activations(const Turn& turn, const Tensor& x, float alpha, bool rotates, Order order)
    : rows(small(x.shape.rows(), "rows")),
      steps(static_cast<int>(ceil_div(x.shape[-1], kRecordDepth))),
      halves(scratch(round_up(rows, kTokenBlock) * steps * kRecordDepth * sizeof(__half))),
      factors(scratch<float>(rows * sizeof(float))) {
  turn.launch(narrow_row, rows, threads_for(steps * kStepChunks / 2, kThreads), 0,
              Narrowing{x.data, static_cast<uint4*>(halves.get()), factors.get(), x.dtype,
                        static_cast<int>(x.shape[-1]), steps, rotates, alpha, order});
}

}  // namespace catlass::cuda
