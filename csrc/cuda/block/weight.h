// Packs weights into records, and reads rows back out of them.
#pragma once

#include "cuda/runtime/queue.h"
#include "cuda/tile/records.h"

namespace catlass::cuda {

// The view is of the host's memory. Equal constants share one copy.
WeightPtr pack_weight(const WeightView& view, Lifetime lifetime);
const Records& records_of(const PackedWeight& weight);

// Rows first, first + 1, ... as fp16 [count, steps * 128], without their factors.
void decode_rows(const Turn& turn, const Records& weight, int first, int count, void* to);
// The listed rows as [count, k], with their factors.
void look_up_rows(const Turn& turn, const Records& weight, const std::vector<int>& rows, int k, void* to,
                  DType type);

}  // namespace catlass::cuda
