#include "cuda/block/attention.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

constexpr int kWarps = 4;

struct Appending : Attending {
  const float *frequencies, *cos, *sin;
  int64_t frequency_stride;
  int pairs, interleaved;
  float scale;
  int q_heads;  // 0 if there are no queries
  int64_t vectors;
};

// The element d of a vector, turned by the token's angle.
__device__ float turned(const Appending& p, const void* from, DType type, int d, int index,
                        const TokenInfo& token) {
  const float own = load_float(from, type, d);
  if (d >= 2 * p.pairs) return own;
  const bool is_second = p.interleaved ? d % 2 : d >= p.pairs;
  const int pair = p.interleaved ? d / 2 : d - is_second * p.pairs;
  const float other = load_float(from, type, p.interleaved ? d ^ 1 : pair + !is_second * p.pairs);
  float sin, cos;
  if (p.frequencies) {
    sincosf(__fmul_rn(max(token.end - 1, 0), p.frequencies[token.sequence * p.frequency_stride + pair]), &sin,
            &cos);
    sin *= p.scale;
    cos *= p.scale;
  } else {
    sin = p.sin[int64_t{index} * p.pairs + pair];
    cos = p.cos[int64_t{index} * p.pairs + pair];
  }
  return __fadd_rn(__fmul_rn(own, cos), __fmul_rn(other, is_second ? sin : -sin));
}

// A warp for each head of each token. One turn of its lanes is one block of an int8 cache.
__global__ void append_vector(const __grid_constant__ Appending p) {
  static_assert(kCacheBlock == kWarp);
  allow_next();
  const int64_t vector = min(thread_index() / kWarp, p.vectors - 1);
  const int heads = p.q_heads + 2 * p.kv_heads, index = vector / heads, place = vector % heads;
  const int side = place < p.q_heads ? 0 : place < p.q_heads + p.kv_heads ? 1 : 2;
  const int head = side == 0 ? place : (place - p.q_heads) % p.kv_heads, target = side == 0   ? kQ
                                                                                  : side == 1 ? kK
                                                                                              : kV;
  const TokenInfo token = p.tokens[index];
  const SequenceInfo& sequence = p.sequences[token.sequence];
  const Store &source = p.stores[kNewQ + side], &store = p.stores[target];
  const char* from = sequence.starts[kNewQ + side] + source.offset(head, index - sequence.first_token);
  char* to =
      sequence.starts[target] + store.offset(head, side == 0 ? index - sequence.first_token : token.new_slot);
  await_previous();
  if (thread_index() / kWarp >= p.vectors) return;

  constexpr int kAtOnce = 4;
  for (int first = 0; first < store.size; first += kAtOnce * kWarp) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int d = first + i * kWarp + threadIdx.x % kWarp;
      values[i] = d >= store.size ? 0.0f
                  : side == 2     ? load_float(from, source.type, d)
                                  : turned(p, from, source.type, d, index, token);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int d = first + i * kWarp + threadIdx.x % kWarp;
      if (store.type != DType::kInt8) {
        if (d < store.size) store_float(to, store.type, d, values[i]);
        continue;
      }
      const float largest = across_lanes<Largest>(values[i] == values[i] ? fabsf(values[i]) : INFINITY);
      const uint8_t byte = narrow_cache_scale(largest / 127);
      if (d >= store.size) continue;
      // A NaN becomes code 0.
      to[d] = __float2int_rn(values[i] / widen_cache_scale(byte));
      if (d % kCacheBlock == 0) to[store.size + d / kCacheBlock] = byte;
    }
  }
}

}  // namespace

void append_tokens(const Turn& turn, const Attending& attending, int tokens, const Rotary& rotary,
                   bool with_queries) {
  const int q_heads = with_queries ? attending.kv_heads * attending.group : 0;
  const int64_t vectors = int64_t{tokens} * (q_heads + 2 * attending.kv_heads);
  turn.launch(append_vector, ceil_div(vectors, kWarps), kWarps * kWarp, 0,
              Appending{attending, rotary.frequencies, turn.stage(rotary.cos), turn.stage(rotary.sin),
                        rotary.frequency_stride, static_cast<int>(rotary.pairs), rotary.interleaved,
                        rotary.scale, q_heads, vectors});
}

}  // namespace catlass::cuda
