// Rows of activations in fp16. Each is scaled by a power of two, so that none can overflow.
#pragma once

#include "cuda/runtime/queue.h"

namespace catlass::cuda {

// The tokens of one small product on the tensor cores.
constexpr int kTokenBlock = 8;

struct Activations {
  // Either [rows, steps * 128], or as lanes meet a record: [rows / 8][steps][chunk 4][lane] of 16 bytes.
  enum class Order { kRows, kLanes };

  // The factors undo the scaling, and apply alpha.
  Activations(const Turn& turn, const Tensor& x, float alpha, bool rotates, Order order);

  int rows;
  int steps;
  std::shared_ptr<void> halves;
  std::shared_ptr<float> factors;
};

}  // namespace catlass::cuda
