// Merges the outputs of experts into the rows of their tokens.
#pragma once

#include "ops/kernel.h"

namespace catlass {

// Y[r] = sum over p < used with row_index[p] == r of logit[p] * X[p], plus shared_weight * shared[r -
// offset].
struct RoutingArgs {
  Tensor x, logit, row_index, shared;
  int64_t used = 0;
  int64_t batch = 0;
  float shared_weight = 1;
  int64_t shared_offset = 0;
  float* y = nullptr;

  int64_t width() const { return x.shape[1]; }
  int64_t target(int64_t row) const { return static_cast<const int64_t*>(row_index.data)[row]; }
  float weight(int64_t row) const { return static_cast<const float*>(logit.data)[row]; }
  Range shared_rows() const { return {shared_offset, shared_offset + (shared ? shared.shape[0] : 0)}; }

  // For an X that is a matrix.
  void check() const {
    const Shape rows = {x.shape[0]};
    if (logit.shape != rows || row_index.shape != rows)
      fail("logit has shape ", logit.shape, " and row_index ", row_index.shape, ", but both need ", rows);
    if (batch < 0) fail("attribute batch is ", batch, ", but must not be negative");
    if (shared && (shared.shape.rank() != 2 || shared.shape[1] != width()))
      fail("shared has shape ", shared.shape, ", but needs [R, ", width(), "]");
    if (shared && (shared_offset < 0 || shared_offset > batch - shared.shape[0]))
      fail("shared has ", shared.shape[0], " rows from shared_offset=", shared_offset, ", but batch is ",
           batch);
    for (int64_t row = 0; row < used; ++row) {
      if (target(row) < 0 || target(row) >= batch)
        fail("row_index[", row, "] is ", target(row), ", but must be from 0 to ", batch - 1);
    }
  }
};

using RoutingKernel = Kernel<RoutingArgs>;

}  // namespace catlass
