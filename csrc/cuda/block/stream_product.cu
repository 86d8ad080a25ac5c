// A block takes one or two units of 32 columns, for up to 16 rows. Its warps share out K. Each has a ring of
// records in shared memory, which it starts to fill while the kernel before it still runs.
#include "cuda/block/stream_product.h"
#include "cuda/epilogue/activation.cuh"
#include "cuda/tile/decode.cuh"
#include "cuda/tile/mma.cuh"

namespace catlass::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMostParts = 3;

constexpr int slots_for(int bits) { return bits == 4 ? 4 : 2; }

struct Streaming {
  Records parts[kMostParts];
  const uint4* x;
  const float* row_factors;
  LinearOutput output;
  int rows;
  int slot_bytes;
};

// 32 columns of a part.
struct Unit {
  const Records* part;
  int index;
  int first_column;  // of the part, among those of all parts
};

template <int kUnits>
__device__ Unit unit_of(const Streaming& p, int block, int own) {
  if (p.output.gated) return {&p.parts[own], block, own * p.parts[0].n};
  Unit unit = {p.parts, block * kUnits + own, 0};
  while (true) {
    const int units = (unit.part->n + kUnits * kRecordRows - 1) / (kUnits * kRecordRows) * kUnits;
    if (unit.index < units) return unit;
    unit = {unit.part + 1, unit.index - units, unit.first_column + unit.part->n};
  }
}

template <int kBits, int kBlocks>
__device__ void multiply_record(const char* record, bool has_zeros, const uint4 (&x)[kBlocks][4],
                                float (&sums)[2][kBlocks][4]) {
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
    uint4 chunks[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place place = {panel, half, static_cast<int>(threadIdx.x % kWarp)};
      const Decoder<kBits> decoder(record, place, has_zeros);
      uint4 vectors[kBits / 4];
#pragma unroll
      for (int i = 0; i < kBits / 4; ++i)
        vectors[i] = *reinterpret_cast<const uint4*>(record + place.vector(kBits, i));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunks[half][i] = decoder.chunk(reinterpret_cast<const uint32_t*>(vectors) + i * decoder.kChunkWords);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 upper = chunks[0][i], lower = chunks[1][i];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint4 own = x[block][i];
        multiply_small(sums[panel][block], {upper.x, upper.y}, {lower.x, lower.y}, {own.x, own.y});
        multiply_small(sums[panel][block], {upper.z, upper.w}, {lower.z, lower.w}, {own.z, own.w});
      }
    }
  }
}

template <int kBits, int kUnits, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks == 1 ? 3 : 2)
    stream(const __grid_constant__ Streaming p) {
  constexpr int kSlots = slots_for(kBits), kTokens = kBlocks * kTokenBlock, kColumns = kUnits * kRecordRows;
  extern __shared__ __align__(128) char shared[];
  __shared__ Barrier barriers[kWarps][kSlots];
  allow_next();
  const int lane = threadIdx.x % kWarp, warp = uniform(threadIdx.x / kWarp);
  const int token_tiles = (p.rows + kTokens - 1) / kTokens;
  const int block = blockIdx.x / token_tiles, first_token = blockIdx.x % token_tiles * kTokens;
  const int steps = p.parts[0].steps, items = (steps - warp + kWarps - 1) / kWarps * kUnits;
  char* ring = shared + warp * kSlots * p.slot_bytes;
  Barrier* filled = barriers[warp];

  const char* sources[kUnits];
  int sizes[kUnits];
#pragma unroll
  for (int own = 0; own < kUnits; ++own) {
    const Unit unit = unit_of<kUnits>(p, block, own);
    sources[own] = unit.part->record(unit.index, warp);
    sizes[own] = unit.part->record_bytes();
  }
  // kUnits divides kSlots, so a slot always serves the same unit.
  const auto fetch = [&](int item, int own) {
    if (lane != 0 || item >= items) return;
    Barrier& done = filled[item % kSlots];
    done.arrive_and_expect(sizes[own]);
    stream_in(shared_address(ring + item % kSlots * p.slot_bytes),
              sources[own] + int64_t{item / kUnits * kWarps} * sizes[own], sizes[own], done);
  };
  if (lane == 0) {
    for (int slot = 0; slot < kSlots; ++slot) filled[slot].init(1);
    fence_async();
  }
#pragma unroll
  for (int item = 0; item < kSlots; ++item) fetch(item, item % kUnits);

  // In the epilogue, a warp takes one unit of some tokens, and its lanes the columns.
  const Unit last = unit_of<kUnits>(p, block, warp % kUnits);
  const int in_part = last.index * kRecordRows + lane, column = last.first_column + in_part;
  const bool is_real = in_part < last.part->n;
  const float factor = last.part->factors[in_part];
  __syncwarp();
  await_previous();
  const float bias = is_real ? load_optional(p.output.bias, p.output.bias_type, column) : 0.0f;

  uint4 next[kBlocks][4] = {};
  const auto load_x = [&](int step) {
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i) {
      const int token = first_token + i / 4 * kTokenBlock;
      if (step < steps && token + lane / 4 < p.rows)
        next[i / 4][i % 4] = p.x[((int64_t{token / kTokenBlock} * steps + step) * 4 + i % 4) * kWarp + lane];
    }
  };
  load_x(warp);
  float sums[kUnits][2][kBlocks][4] = {};
  for (int item = 0, step = warp; item < items; item += kUnits, step += kWarps) {
    uint4 x[kBlocks][4];
#pragma unroll
    for (int i = 0; i < kBlocks * 4; ++i) x[i / 4][i % 4] = next[i / 4][i % 4];
    load_x(step + kWarps);
#pragma unroll
    for (int own = 0; own < kUnits; ++own) {
      const unsigned turn = item + own;
      filled[turn % kSlots].wait(turn / kSlots);
      const bool has_zeros = sizes[own] > code_bytes(kBits) + kRecordTableBytes;
      multiply_record<kBits>(ring + turn % kSlots * p.slot_bytes, has_zeros, x, sums[own]);
      __syncwarp();
      fetch(turn + kSlots, own);
    }
  }

  // Each warp leaves its sums in its own ring. The padding keeps lanes in different banks.
  constexpr int kPitch = kColumns + 4;
#pragma unroll
  for (int i = 0; i < kUnits * 2 * kBlocks * 4; ++i) {
    const int panel = i / (kBlocks * 4), tokens = i / 4 % kBlocks;
    reinterpret_cast<float*>(ring)[(tokens * kTokenBlock + lane % 4 * 2 + i % 2) * kPitch + panel * 16 +
                                   i % 4 / 2 * 8 + lane / 4] = sums[panel / 2][panel % 2][tokens][i % 4];
  }
  __syncthreads();
  const LinearOutput& output = p.output;
  __shared__ float ups[kTokens][kRecordRows];
  constexpr int kRounds = kTokens * kUnits / kWarps;
  float z[kRounds], residual[kRounds];
  const bool stores = is_real && !(output.gated && warp % kUnits);
  const auto token_of = [&](int round) { return round * (kWarps / kUnits) + warp / kUnits; };
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = token_of(round), row = first_token + token;
    if (row >= p.rows) break;
    const float row_factor = p.row_factors[row];
    residual[round] =
        stores ? load_optional(output.residual, output.type, row * output.width + column) : 0.0f;
    float sum = 0;
#pragma unroll
    for (int from = 0; from < kWarps; ++from) {
      sum += reinterpret_cast<const float*>(
          shared + from * kSlots * p.slot_bytes)[token * kPitch + warp % kUnits * kRecordRows + lane];
    }
    z[round] = sum * factor * row_factor + bias;
    if (output.gated && warp % kUnits) ups[token][lane] = z[round];
  }
  if (output.gated) __syncthreads();
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int token = token_of(round), row = first_token + token;
    if (row >= p.rows || !stores) break;
    const float y =
        activate(output.activation, z[round]) * (output.gated ? ups[token][lane] : 1.0f) + residual[round];
    store_float(output.y, output.type, row * output.width + column, y);
  }
}

}  // namespace

void stream_product(const Turn& turn, const Activations& x, std::span<const Records> parts,
                    const LinearOutput& output) {
  Streaming p = {{}, static_cast<const uint4*>(x.halves.get()), x.factors.get(), output, x.rows, 0};
  std::ranges::copy(parts, p.parts);
  int64_t singles = 0, doubles = 0;
  for (const Records& part : parts) {
    p.slot_bytes = std::max(p.slot_bytes, part.record_bytes());
    singles += ceil_div(part.n, kRecordRows);
    doubles += ceil_div(part.n, 2 * kRecordRows);
  }
  // Two units read the activations half as often, but must leave enough blocks.
  const bool paired = output.gated || doubles > turn->multiprocessors;
  const int64_t blocks = output.gated ? singles / 2 : paired ? doubles : singles;
  const bool few = x.rows <= kTokenBlock;
  with_bits(parts[0].bits, [&](auto bits) {
    const auto kernel = paired ? (few ? stream<bits(), 2, 1> : stream<bits(), 2, 2>)
                               : (few ? stream<bits(), 1, 1> : stream<bits(), 1, 2>);
    turn.launch(kernel, blocks * ceil_div(x.rows, 2 * kTokenBlock), kThreads,
                kWarps * slots_for(bits()) * p.slot_bytes, p);
  });
}

}  // namespace catlass::cuda
