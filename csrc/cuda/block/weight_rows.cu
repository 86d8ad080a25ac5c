// Records back to plain rows.
#include "cuda/block/weight.h"
#include "cuda/tile/decode.cuh"

namespace catlass::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kStepChunks = kRecordDepth / Chunk::kSize;

struct Decoding {
  Records weight;
  const int* listed;
  void* to;
  int first, count, k;
  DType type;
};

// A thread for each chunk.
template <int bits>
__global__ void decode_chunks(Decoding p) {
  take_over();
  const int chunks = p.weight.steps * kStepChunks, blocks = (chunks + kThreads - 1) / kThreads;
  const int index = blockIdx.x / blocks, chunk = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (chunk >= chunks) return;
  const int row = p.listed ? p.listed[index] : p.first + index, word = chunk % 4 * Decoder<bits>::kChunkWords;
  const char* record = p.weight.record(row / kRecordRows, chunk / kStepChunks);
  const Place place = Place::of(row, chunk % kStepChunks / 4);
  const uint4 halves =
      Decoder<bits>(record, place, p.weight.has_zeros)
          .chunk(reinterpret_cast<const uint32_t*>(record + place.vector(bits, word / 4)) + word % 4);
  if (!p.listed) {
    static_cast<uint4*>(p.to)[int64_t{index} * chunks + chunk] = halves;
    return;
  }
  const uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
  Chunk values;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    const __half2 pair = as_halves(pairs[i / 2]);
    values.values[i] = __half2float(i % 2 ? pair.y : pair.x) * p.weight.factors[row];
  }
  if (p.weight.is_rotated) values.rotate();
  values.store(p.to, p.type, int64_t{index} * p.k + chunk * Chunk::kSize, p.k - chunk * Chunk::kSize);
}

void decode(const Turn& turn, const Decoding& decoding) {
  const int64_t chunks = decoding.weight.steps * kStepChunks;
  with_bits(decoding.weight.bits, [&](auto bits) {
    turn.launch(decode_chunks<bits()>, decoding.count * ceil_div(chunks, kThreads),
                threads_for(chunks, kThreads), 0, decoding);
  });
}

}  // namespace

void decode_rows(const Turn& turn, const Records& weight, int first, int count, void* to) {
  decode(turn, {weight, nullptr, to, first, count, 0, DType::kFloat16});
}

void look_up_rows(const Turn& turn, const Records& weight, const std::vector<int>& rows, int k, void* to,
                  DType type) {
  decode(turn, {weight, turn.stage(rows), to, 0, small(std::ssize(rows), "ids"), k, type});
}

}  // namespace catlass::cuda
