#include "ops/linear.h"

namespace catlass {

Shape LinearArgs::check() const {
  int64_t columns = 0;
  for (const WeightPtr& part : parts) {
    if (x.shape.rank() == 0 || x.shape[-1] != part->k) {
      fail("the input has shape ", x.shape, ", but the weight needs a last axis of K=", part->k);
    }
    columns += part->n;
  }
  require_shape("bias", bias, {columns});
  if (gated && parts.size() != 2) fail("gating needs two weights, but there are ", parts.size());
  if (gated && parts[0]->n != parts[1]->n) {
    fail("gating needs two weights of equal size, but they have ", parts[0]->n, " and ", parts[1]->n,
         " rows");
  }
  const Shape result = x.shape.with(-1, gated ? columns / 2 : columns);
  if (residual && residual.shape != result) {
    fail("residual has shape ", residual.shape, ", but needs the output's, ", result);
  }
  return result;
}

Cost LinearArgs::cost() const {
  Cost cost;
  for (const WeightPtr& part : parts) {
    cost.operations += 2 * rows().count() * part->k * part->n;
    cost.bytes += part->bytes();
  }
  return cost;
}

}  // namespace catlass
