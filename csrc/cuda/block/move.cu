#include "cuda/block/move.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

constexpr int kThreads = 256;
// Up to this size an upload is staged, which leaves the segment whole.
constexpr int64_t kMostStagedBytes = 256 << 10;

template <class Unit>
__global__ void move_units(RowMove p) {
  take_over();
  const int64_t to_units = p.to_bytes / sizeof(Unit), from_units = p.from_bytes / sizeof(Unit);
  const int64_t row = thread_index() / to_units, unit = thread_index() % to_units;
  if (row >= p.rows) return;
  const int64_t source = p.indices ? row / p.count * p.size + p.indices[row % p.count] : row;
  Unit value = {};
  if (unit < from_units) value = static_cast<const Unit*>(p.from)[source * from_units + unit];
  static_cast<Unit*>(p.to)[thread_index()] = value;
}

template <class Unit>
bool move_in(const Turn& turn, const RowMove& move) {
  if (!aligned_to(sizeof(Unit), move.to, move.from, move.to_bytes, move.from_bytes)) return false;
  turn.launch(move_units<Unit>, ceil_div(move.rows * (move.to_bytes / sizeof(Unit)), kThreads), kThreads, 0,
              move);
  return true;
}

struct Spread {
  float* to;
  const void* from;
  int64_t count, across, repeat, width;
  DType type;
};

__global__ void spread_floats(Spread p) {
  take_over();
  const int64_t i = thread_index(), from = i / p.width * p.across + i % p.width / p.repeat;
  if (i >= p.count) return;
  p.to[i] = p.type == DType::kUint64
                ? __uint_as_float(static_cast<const uint64_t*>(p.from)[from] & kWideScaleBits)
                : load_float(p.from, p.type, from);
}

void copy_and_wait(const Turn& turn, void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
  turn->start();
  check(cudaMemcpyAsync(to, from, bytes, kind, turn->stream), "running kernels, or copying their data");
  turn->wait();
}

}  // namespace

void move_rows(const Turn& turn, const RowMove& move) {
  move_in<uint4>(turn, move) || move_in<uint32_t>(turn, move) || move_in<uint8_t>(turn, move);
}

void spread(const Turn& turn, float* to, const Tensor& from, int64_t repeat, int64_t width) {
  const int64_t count = from.shape.rows() * width;
  turn.launch(spread_floats, ceil_div(count, kThreads), kThreads, 0,
              Spread{to, from.data, count, from.shape[-1], repeat, width, from.dtype});
}

void upload(const Turn& turn, void* to, const void* from, int64_t bytes) {
  if (bytes > kMostStagedBytes) return copy_and_wait(turn, to, from, bytes, cudaMemcpyHostToDevice);
  move_rows(turn, {to, turn->stage(from, bytes), 1, bytes, bytes});
}

void download(const Turn& turn, void* to, const void* from, int64_t bytes) {
  if (bytes > 0) copy_and_wait(turn, to, from, bytes, cudaMemcpyDeviceToHost);
}

}  // namespace catlass::cuda
