#include "cuda/epilogue/activation.cuh"
#include "cuda/epilogue/finish.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

struct Finish : GateArgs {
  const void* residual;
  int64_t chunks;  // in a row
};

__global__ void finish_chunks(Finish p) {
  take_over();
  const int64_t row = thread_index() / p.chunks, column = thread_index() % p.chunks * Chunk::kSize;
  if (row >= p.rows) return;
  const int64_t count = p.columns - column, from = row * p.stride + column, to = row * p.columns + column;
  Chunk y = Chunk::load(p.gate, p.type, from, count);
  const Chunk up = Chunk::load(p.up, p.type, from, p.up ? count : 0);
  const Chunk residual = Chunk::load(p.residual, p.y_type, to, p.residual ? count : 0);
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i)
    y.values[i] = activate(p.activation, y.values[i]) * (p.up ? up.values[i] : 1.0f) + residual.values[i];
  y.store(p.y, p.y_type, to, count);
}

}  // namespace

void finish(const Turn& turn, const GateArgs& args, const void* residual) {
  const int64_t chunks = ceil_div(args.columns, Chunk::kSize);
  turn.launch(finish_chunks, ceil_div(args.rows * chunks, 256), 256, 0, Finish{args, residual, chunks});
}

}  // namespace catlass::cuda
