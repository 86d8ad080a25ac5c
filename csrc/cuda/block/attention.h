// Attention as the GPU's kernels see it. Strides count bytes.
//
// The query heads that share a key head are packed into rows, token by token, so that one pass over the keys
// serves them all.
#pragma once

#include "cuda/runtime/queue.h"

namespace catlass::cuda {

// How one of Q, K, V and Y lies, from the start of a sequence.
struct Store {
  int64_t head_stride, token_stride, run_stride, page_stride;
  int page_tokens;
  int size;
  DType type;
  int is_direct;  // its type is the tensor cores', and each chunk of 8 is whole and aligned

  constexpr int64_t offset(int head, int slot) const {
    return head * head_stride + (page_tokens
                                     ? slot / page_tokens * page_stride + slot % page_tokens * token_stride
                                     : slot * token_stride);
  }
};

enum : int { kQ, kQTail, kK, kKTail, kV, kY, kNewQ, kNewK, kNewV, kStores };

struct SequenceInfo {
  char* starts[kStores];
  int first_token, tokens;
  int first_slot;
  int first_page;   // in the list of all sequences' pages
  int page_tokens;  // 0 if its slots follow each other, and 1 if each is listed
  int unused;

  constexpr int slot(const int* pages, int key) const {
    return page_tokens ? pages[first_page + key / page_tokens] * page_tokens + key % page_tokens
                       : first_slot + key;
  }
};

struct alignas(16) TokenInfo {
  int begin, end;  // the keys that it sees
  int sequence;
  int new_slot;
};

struct Attending {
  Store stores[kStores];
  const SequenceInfo* sequences;
  const TokenInfo* tokens;
  const int* pages;
  int kv_heads;
  int group;  // query heads to each of those
};

// One tile of rows against some keys, for each key head.
struct WorkItem {
  int sequence, first_row;
  int begin, end;
  int clear_begin, clear_end;  // the keys that every row sees
  int partial;                 // where its result goes to be merged, or -1
  int pieces;                  // that the rows' keys were split into
};

// What one block of threads takes.
struct FlashShape {
  int depth, width, keys, rows;
};
constexpr FlashShape kFlashShapes[] = {
    {64, 64, 128, 128}, {128, 128, 128, 128}, {256, 256, 64, 128}, {576, 256, 32, 64}};

struct Work {
  int shape;
  int slices;  // of the values, where they are wider than the shape
  std::vector<WorkItem> items;
  std::vector<WorkItem> merges;  // the first of each split
  int partials = 0;
  int partial_rows = 0;
};

// Stores the new keys and values, and the queries if kQ is wanted, each turned by the rotary embedding.
void append_tokens(const Turn& turn, const Attending& attending, int tokens, const Rotary& rotary,
                   bool with_queries);
// `type` is fp16 or bf16.
void flash_attention(const Turn& turn, const Attending& attending, const Work& work, DType type, float scale,
                     float softcap);

}  // namespace catlass::cuda
