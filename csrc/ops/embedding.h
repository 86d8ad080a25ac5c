// Rows of a weight, looked up by index.
#pragma once

#include "core/executor.h"
#include "ops/weight.h"

namespace catlass {

struct EmbeddingArgs {
  Tensor ids;  // int32 or int64
  const PackedWeight* table = nullptr;
  bool negative_from_end = false;
  DType y_type = DType::kFloat32;
  void* y = nullptr;

  // Checks every id and returns the shape of Y.
  Shape check() const;
  int64_t row(int64_t position) const;
};

class EmbeddingKernel : public WeightPacker {
 public:
  virtual void run(const EmbeddingArgs& args, const Executor& executor) const = 0;
};

}  // namespace catlass
