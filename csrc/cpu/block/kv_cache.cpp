#include "cpu/block/kv_cache.h"

#include <cmath>
#include <cstring>

#include "core/buffer.h"
#include "core/scalar.h"
#include "cpu/block/prefetch.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

constexpr int64_t kTokensInItem = 64;
constexpr int64_t kTokensAhead = 6;  // of a prefetch

void carry_over(const Append& append, const Heads& past, const Heads& present, int64_t batch, int64_t head) {
  if (past.data == present.data) return;
  const size_t slot_bytes = present.token_stride * size_of(present.dtype);
  char* to = static_cast<char*>(present.at(batch, head, 0));
  const size_t kept = append.past_slots * slot_bytes;
  if (kept > 0) std::memcpy(to, past.at(batch, head, 0), kept);
  std::memset(to + kept, 0, append.slots * slot_bytes - kept);
}

float scale_at(const Heads& cache, int64_t head, int64_t size, int64_t d) {
  return cache.scales[cache.scales_by_channel ? head * size + d : 0];
}

void load_scaled(const Heads& cache, const uint8_t* codes, int64_t head, int64_t size, float* out) {
  for (int64_t d = 0; d < size; ++d) {
    const int level =
        cache.dtype == DType::kInt8 ? static_cast<int8_t>(codes[d]) : (codes[d / 2] >> d % 2 * 4 & 15) - 8;
    out[d] = static_cast<float>(level) * scale_at(cache, head, size, d);
  }
}

void store_scaled(const void* x, DType type, int64_t head, int64_t size, const Heads& cache, uint8_t* codes) {
  const float top = cache.dtype == DType::kInt8 ? 127 : 7;
  for (int64_t d = 0; d < size; ++d) {
    const float scale = scale_at(cache, head, size, d),
                steps = scale == 0 ? 0 : read_float(x, type, d) * (1 / scale);
    const int level = steps == steps ? static_cast<int>(std::lrint(std::clamp(steps, -top - 1, top))) : 0;
    if (cache.dtype == DType::kInt8) {
      codes[d] = static_cast<uint8_t>(level);
    } else {
      codes[d / 2] = static_cast<uint8_t>(d % 2 ? codes[d / 2] | (level + 8) << 4 : level + 8);
    }
  }
}

void load_vector(const Heads& from, int64_t batch, int64_t head, int64_t token, int64_t size,
                 const Tiles& tiles, float* out) {
  const void* stored = from.at(batch, head, token);
  if (from.scales) return load_scaled(from, static_cast<const uint8_t*>(stored), head, size, out);
  if (from.dtype == DType::kInt8) return tiles.widen_cached(static_cast<const uint8_t*>(stored), size, out);
  const int64_t run = from.run_stride ? Heads::kRun : size;
  for (int64_t first = 0; first < size; first += run, stored = advance(stored, from.dtype, from.run_stride))
    tiles.convert(stored, from.dtype, out + first, DType::kFloat32, run);
}

void store_vector(const void* x, DType type, int64_t head, int64_t size, const Tiles& tiles,
                  const Heads& cache, void* to) {
  if (cache.scales) return store_scaled(x, type, head, size, cache, static_cast<uint8_t*>(to));
  if (cache.dtype != DType::kInt8) return tiles.convert(x, type, to, cache.dtype, size);
  tiles.narrow_cached(static_cast<const float*>(x), size, static_cast<int8_t*>(to));
}

void load_with_tail(const AttentionArgs& args, const Heads& from, const Heads& tail, int64_t batch,
                    int64_t head, int64_t token, const Tiles& tiles, float* out) {
  const int64_t front = args.head_size - args.tail_size;
  load_vector(from, batch, head, token, front, tiles, out);
  if (args.tail_size) load_vector(tail, batch, head, token, args.tail_size, tiles, out + front);
}

// Whether the tiles can read several tokens where they lie.
bool is_plain(const AttentionArgs& args, const Heads& heads) {
  return heads.dtype == DType::kFloat32 && !heads.run_stride && !heads.page_tokens && !args.tail_size;
}

// Describes the rotation of some tokens from `token` on, all but where they are.
HeadRotation rotation_of(const AttentionArgs& args, int64_t batch, int64_t token, float scale) {
  const Rotary& rotary = args.rotary;
  const int64_t row = (rotary.starts.empty() ? batch * args.queries : rotary.starts[batch]) + token;
  return {.x = nullptr,
          .size = args.head_size,
          .cos = rotary.cos.data() + row * rotary.pairs,
          .sin = rotary.sin.data() + row * rotary.pairs,
          .pairs = rotary.pairs,
          .interleaved = rotary.interleaved,
          .scale = scale,
          .out = nullptr};
}

HeadRotation plain_copy(int64_t size) { return {nullptr, size, nullptr, nullptr, 0, false, 1, nullptr}; }

void load_plain(HeadRotation job, const Heads& from, int64_t batch, int64_t head, Range tokens,
                const Tiles& tiles, float* out, int64_t stride) {
  job.x = static_cast<const float*>(from.at(batch, head, tokens.begin));
  job.x_stride = from.token_stride;
  job.count = tokens.size();
  job.out = out;
  job.out_stride = stride;
  tiles.rotate_head(job);
}

}  // namespace

void load_key(const AttentionArgs& args, int64_t batch, int64_t head, int64_t slot, const Tiles& tiles,
              float* out) {
  if (args.rotary.turns_keys) return load_rotated(args, args.k, batch, head, slot, tiles, out);
  load_with_tail(args, args.k, args.k_tail, batch, head, slot, tiles, out);
}

void load_value(const AttentionArgs& args, int64_t batch, int64_t head, int64_t slot, const Tiles& tiles,
                float* out) {
  load_vector(args.v, batch, head, slot, args.value_size, tiles, out);
}

void load_keys(const AttentionArgs& args, int64_t batch, int64_t head, Range slots, const Tiles& tiles,
               float* out, int64_t stride) {
  if (is_plain(args, args.k)) {
    const HeadRotation job =
        args.rotary.turns_keys ? rotation_of(args, batch, slots.begin, 1) : plain_copy(args.head_size);
    return load_plain(job, args.k, batch, head, slots, tiles, out, stride);
  }
  for (int64_t slot = slots.begin; slot < slots.end; ++slot, out += stride)
    load_key(args, batch, head, slot, tiles, out);
}

void load_values(const AttentionArgs& args, int64_t batch, int64_t head, Range slots, const Tiles& tiles,
                 float* out, int64_t stride) {
  if (is_plain(args, args.v))
    return load_plain(plain_copy(args.value_size), args.v, batch, head, slots, tiles, out, stride);
  for (int64_t slot = slots.begin; slot < slots.end; ++slot, out += stride)
    load_value(args, batch, head, slot, tiles, out);
}

void load_queries(const AttentionArgs& args, int64_t batch, int64_t head, Range tokens, const Tiles& tiles,
                  float* out, int64_t stride) {
  if (is_plain(args, args.q) && args.growth == 0 && args.sequences[batch].averages.empty()) {
    const HeadRotation job = rotation_of(args, batch, tokens.begin, args.scale);
    return load_plain(job, args.q, batch, head, tokens, tiles, out, stride);
  }
  for (int64_t token = tokens.begin; token < tokens.end; ++token, out += stride) {
    if (token + kTokensAhead < tokens.end)
      prefetch(args.q.at(batch, head, token + kTokensAhead), args.head_size * size_of(args.q.dtype));
    load_rotated(args, args.q, batch, head, token, tiles, out, args.scale_of(batch, token));
  }
}

void load_rotated(const AttentionArgs& args, const Heads& from, int64_t batch, int64_t head, int64_t token,
                  const Tiles& tiles, float* out, float scale) {
  HeadRotation job = rotation_of(args, batch, token, scale);
  if (is_plain(args, from)) return load_plain(job, from, batch, head, {token, token + 1}, tiles, out, 0);
  load_with_tail(args, from, args.q_tail, batch, head, token, tiles, out);
  job.x = job.out = out;
  tiles.rotate_head(job);
}

void append_tokens(const AttentionArgs& args, int64_t batch, int64_t head, Range tokens, const Tiles& tiles,
                   float* scratch) {
  const Append& append = *args.append;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (const int64_t later = token + kTokensAhead; later < tokens.end) {
      prefetch(append.new_k.at(batch, head, later), args.head_size * size_of(append.new_k.dtype));
      prefetch(append.new_v.at(batch, head, later), args.value_size * size_of(append.new_v.dtype));
    }
    const int64_t slot = args.sequences[batch].new_slot(token);
    load_rotated(args, append.new_k, batch, head, token, tiles, scratch);
    store_vector(scratch, DType::kFloat32, head, args.head_size, tiles, args.k, args.k.at(batch, head, slot));
    store_vector(append.new_v.at(batch, head, token), append.new_v.dtype, head, args.value_size, tiles,
                 args.v, args.v.at(batch, head, slot));
  }
}

void append_to_cache(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  if (!args.append || args.append->slots == 0) return;
  const Append& append = *args.append;
  const int64_t heads = static_cast<int64_t>(args.sequences.size()) * args.kv_heads;
  if (append.past_k.data != args.k.data || append.past_v.data != args.v.data) {
    const int lanes = lanes_for_elements(executor, heads * append.slots * args.head_size);
    for_each_item(executor, lanes, heads, [&](int, int64_t item) {
      carry_over(append, append.past_k, args.k, item / args.kv_heads, item % args.kv_heads);
      carry_over(append, append.past_v, args.v, item / args.kv_heads, item % args.kv_heads);
    });
  }

  const int64_t pieces = ceil_div(append.tokens, kTokensInItem);
  const int lanes = lanes_for_elements(executor, 2 * heads * append.tokens * args.head_size);
  const LaneBuffer<float> rotated(lanes, args.head_size);
  for_each_item(executor, lanes, heads * pieces, [&](int lane, int64_t item) {
    const int64_t batch = item / pieces / args.kv_heads, head = item / pieces % args.kv_heads;
    const Sequence& sequence = args.sequences[batch];
    const Range tokens =
        piece(append.ragged ? std::ssize(sequence.visible) : append.tokens, kTokensInItem, item % pieces);
    append_tokens(args, batch, head, tokens, tiles, rotated[lane]);
  });
}

}  // namespace catlass::cpu
