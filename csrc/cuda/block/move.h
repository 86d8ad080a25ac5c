// Data that changes its place, and at most its type.
#pragma once

#include "cuda/runtime/queue.h"

namespace catlass::cuda {

// Each row of `to` starts with a row of `from`, and ends in zeros.
struct RowMove {
  void* to;
  const void* from;
  int64_t rows;
  int64_t to_bytes;
  int64_t from_bytes;
  // If set, these `count` rows are taken from each run of `size`.
  const int64_t* indices = nullptr;
  int64_t count = 0;
  int64_t size = 0;
};

void move_rows(const Turn& turn, const RowMove& move);
void spread(const Turn& turn, float* to, const Tensor& from, int64_t repeat, int64_t width);

void upload(const Turn& turn, void* to, const void* from, int64_t bytes);
void download(const Turn& turn, void* to, const void* from, int64_t bytes);

}  // namespace catlass::cuda
