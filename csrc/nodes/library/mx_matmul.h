// The product of MxMatmul, which also starts the fused chains.
#pragma once

#include "nodes/library/product_adapter.h"

namespace catlass {

class MxProduct : public ProductAdapter {
 public:
  enum : size_t { kA, kB, kAScale, kBScale, kBias, kGroupList, kAScale0, kBScale0, kInputs };

 protected:
  MxProduct(const Node& node, std::unique_ptr<ProductKernel> kernel);

  PairedOperands operands_of(const Call& call) const;
  void multiply_into(const Call& call, PairedOperands& operands, void* y, DType y_type) const;
  // False, with nothing done, if the kernel cannot run the two as one.
  bool multiply_chained(const Call& call, PairedOperands& operands, const Chain& chain) const;

 private:
  ProductForm form_;
};

}  // namespace catlass
