#include "ops/embedding.h"

#include "core/scalar.h"

namespace catlass {

Shape EmbeddingArgs::check() const {
  const int64_t lowest = negative_from_end ? -table->n : 0;
  for (int64_t position = 0, count = ids.shape.count(); position < count; ++position) {
    const int64_t id = read_index(ids.data, ids.dtype, position);
    if (id < lowest || id >= table->n) {
      fail("id ", id, " at position ", position, " is outside the table, whose ids run from ", lowest, " to ",
           table->n - 1);
    }
  }
  Shape result = ids.shape;
  result.append(table->k);
  return result;
}

int64_t EmbeddingArgs::row(int64_t position) const {
  const int64_t id = read_index(ids.data, ids.dtype, position);
  return id < 0 ? id + table->n : id;
}

}  // namespace catlass
