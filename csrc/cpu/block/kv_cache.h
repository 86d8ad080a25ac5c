// What happens to queries, keys and values before attention.
#pragma once

#include "cpu/tile/tiles.h"
#include "ops/attention.h"

namespace catlass::cpu {

// Read one key or value as floats, however it is stored.
void load_key(const AttentionArgs& args, int64_t batch, int64_t head, int64_t slot, const Tiles& tiles,
              float* out);
void load_value(const AttentionArgs& args, int64_t batch, int64_t head, int64_t slot, const Tiles& tiles,
                float* out);

// The same for adjacent slots, into rows that are `stride` apart.
void load_keys(const AttentionArgs& args, int64_t batch, int64_t head, Range slots, const Tiles& tiles,
               float* out, int64_t stride);
void load_values(const AttentionArgs& args, int64_t batch, int64_t head, Range slots, const Tiles& tiles,
                 float* out, int64_t stride);

// Reads some tokens of one query head, rotated and scaled, into rows that are `stride` apart.
void load_queries(const AttentionArgs& args, int64_t batch, int64_t head, Range tokens, const Tiles& tiles,
                  float* out, int64_t stride);

// Reads one head of a new token, query or key, as floats and applies the rotary embedding and `scale`.
void load_rotated(const AttentionArgs& args, const Heads& from, int64_t batch, int64_t head, int64_t token,
                  const Tiles& tiles, float* out, float scale = 1);

// Stores some new keys and values of one head. `scratch` holds a head's floats.
void append_tokens(const AttentionArgs& args, int64_t batch, int64_t head, Range tokens, const Tiles& tiles,
                   float* scratch);

// Carries out args.append, if there is one.
void append_to_cache(const AttentionArgs& args, const Tiles& tiles, const Executor& executor);

}  // namespace catlass::cpu
