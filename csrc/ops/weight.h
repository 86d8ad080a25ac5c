// A weight matrix as a model stores it, and as a kernel keeps it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "core/tensor.h"
#include "formats/format.h"

namespace catlass {

// A 2-D table of floats or of codes. Codes narrower than a byte fill it from the low bits up.
struct Table {
  const void* data = nullptr;
  DType float_type = DType::kNone;  // kNone for codes
  int bits = 0;                     // of a code: 2, 4 or 8
  bool is_signed = false;
  int64_t row_stride = 0;  // in elements; 0 repeats one row or column
  int64_t column_stride = 1;
  int first_bit = 0;  // of a table that starts within a byte; weights' codes never do

  // An integer element, with signed ones moved up to start at 0.
  constexpr int code(int64_t row, int64_t column) const {
    const int64_t bit = (row * row_stride + column * column_stride) * bits + first_bit;
    const int stored = (static_cast<const uint8_t*>(data)[bit >> 3] >> (bit & 7)) & ((1 << bits) - 1);
    return is_signed ? stored ^ (1 << (bits - 1)) : stored;
  }
  float value(int64_t row, int64_t column) const;
  Table from_row(int64_t row) const;
};

// W[n][k] = (level of values[n][k] - zero_points[n][k / block_size]) * scales[n][k / block_size], or just
// values[n][k] when those are floats.
struct WeightView {
  int64_t n = 0;
  int64_t k = 0;
  int64_t block_size = 0;  // a multiple of 16
  // The stored blocks are of 16, even if one scale serves a whole row of them.
  bool short_groups = false;
  const WeightFormat* format = nullptr;  // null for floats
  Table values;
  Table scales;
  Table zero_points;                         // without data: the middle code
  bool paired = false;                       // bf16 that is to be packed for the dot products of bf16 pairs
  std::shared_ptr<const void> storage = {};  // holds the tables' data if the model does not

  bool integers() const { return format && format->is_integer(); }
  // A rotated weight's `values` are its bytes, each row has one scale, and `at` is in the rotated basis.
  bool rotated() const { return format && format->is_rotated; }
  // A GGUF weight's `values` are its bytes too, and it has no other table.
  const GgufLayout* gguf() const { return format ? format->gguf : nullptr; }
  // Keeps every `step`-th of these rows.
  WeightView only_rows(Range rows, int64_t step = 1) const;
  // How many activations share a scale under int8 compute.
  int activation_group() const { return short_groups || block_size % 32 != 0 ? 16 : 32; }
  float scale(int64_t row, int64_t block) const;
  float zero_point(int64_t row, int64_t block) const;
  double at(int64_t row, int64_t column) const;
};

// Limits the size arithmetic of every kernel.
constexpr int64_t kMaxMatrixSide = int64_t{1} << 30;

std::span<const WeightFormat> weight_formats();
// The one place that tells a format from a node's tensors. Fails if no format matches.
const WeightFormat& find_format(DType code_type, int64_t bits, DType scale_type, bool is_rotated = false);

// Views the layout of MatMulNBits: for each row, whole blocks of codes. Scales and zero points come one
// for each block or, with `per_channel`, one for each row. Checks every element count.
struct BlockedLayout {
  int64_t n, k, bits, block_size;
  bool per_channel = false;
};
WeightView view_blocked_weight(const BlockedLayout& layout, const Tensor& codes, const Tensor& scales,
                               const Tensor& zero_points);

// Views [N, groups of 64, bytes], as formats/rotated.h describes it.
WeightView view_rotated_weight(int64_t k, const Tensor& codes, const Tensor& scales);

// The GGUF type whose blocks have this many bytes in a tensor of this type, or null.
const WeightFormat* find_gguf_format(DType type, int64_t block_bytes);
// Views [N, blocks, bytes], with the blocks as a GGUF file has them (formats/gguf.h).
WeightView view_gguf_weight(int64_t k, const Tensor& blocks);

// Views a matrix stored [N, K], or [K, N] when `k_first`, as one block. Integers still need their scales.
WeightView view_matrix(const Tensor& matrix, bool k_first);

Table table_of(const Tensor& tensor, int64_t row_stride, int64_t column_stride);
// A table of integers that are all 0.
Table zero_of(DType type);

// A kernel's own form of a weight.
class PackedWeight {
 public:
  PackedWeight(int64_t n, int64_t k) : n(n), k(k) {}
  virtual ~PackedWeight() = default;
  // Zero if this still reads the model's own tensors, which must then stay alive.
  virtual int64_t bytes() const = 0;

  const int64_t n, k;
};

using WeightPtr = std::shared_ptr<const PackedWeight>;

// A constant is packed once and may be shared; anything else is packed for one run.
enum class Lifetime { kConstant, kOneRun };

class WeightPacker {
 public:
  virtual ~WeightPacker() = default;
  virtual WeightPtr pack(const WeightView& weight, Lifetime lifetime) const = 0;
  // `pack` as a function object, which must not outlive this.
  auto packer() const {
    return [this](const WeightView& weight, Lifetime lifetime) { return pack(weight, lifetime); };
  }
};

}  // namespace catlass
