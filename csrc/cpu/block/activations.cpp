#include "cpu/block/activations.h"

#include "cpu/schedule/parallel.h"

namespace catlass::cpu {

Int8Rows::Int8Rows(const Tensor& x, int group, const Tiles& tiles, const Executor& executor)
    : groups_in_row_(ceil_div(x.shape[-1], group)), groups_(x.shape.rows() * groups_in_row_) {
  const int64_t rows = x.shape.rows(), k = x.shape[-1];
  const int64_t bands = ceil_div(rows, tiles.int8_rows);
  for_each_item(executor, lanes_for_elements(executor, rows * k), bands, [&](int, int64_t index) {
    const Range band = piece(rows, tiles.int8_rows, index);
    Int8Group* out = groups_.data() + band.begin * groups_in_row_;
    for (int64_t row = band.begin; row < band.end; ++row) {
      tiles.quantize(advance(x.data, x.dtype, row * k), x.dtype, k, group, out++, band.size());
    }
  });
}

FloatRows::FloatRows(const Tensor& x, int64_t unit, const Tiles& tiles, const Executor& executor)
    : stride(round_up(x.shape[-1], unit)), data_(static_cast<const float*>(x.data)) {
  const int64_t rows = x.shape.rows(), k = x.shape[-1];
  if (x.dtype == DType::kFloat32 && stride == k) return;
  copy_ = Buffer<float>(rows * stride);
  data_ = copy_.data();
  for_each_item(executor, lanes_for_elements(executor, rows * k), rows, [&](int, int64_t row) {
    float* out = copy_.data() + row * stride;
    tiles.convert(advance(x.data, x.dtype, row * k), x.dtype, out, DType::kFloat32, k);
    std::fill(out + k, out + stride, 0.0f);
  });
}

}  // namespace catlass::cpu
