#include "cpu/block/rounded_weight.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "core/buffer.h"
#include "core/scalar.h"

namespace catlass::cpu {
namespace {

// A shorter row would be mostly padding once it is rotated.
constexpr int64_t kShortestRow = kRotation / 2;
// The rotation of larger numbers could overflow.
constexpr float kLargest = 1e36f;
constexpr RotatedCodes kBytes = {8};
constexpr RotatedCodes kNibbles = {4};

// Compares the bits, since a loop over integers is vectorized and a NaN is then the largest of all.
template <class Bits>
bool all_below(const Tensor& tensor, Bits limit) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max();
  const Bits* bits = static_cast<const Bits*>(tensor.data);
  Bits excess = 0;
  for (int64_t i = 0, count = tensor.shape.count(); i < count; ++i) excess |= (bits[i] & kMagnitude) >= limit;
  return !excess;
}

bool is_moderate(const Tensor& weight) {
  if (weight.dtype == DType::kFloat32) return all_below(weight, std::bit_cast<int32_t>(kLargest));
  return all_below<int16_t>(weight,
                            weight.dtype == DType::kFloat16 ? narrow_fp16(kLargest) : narrow_bf16(kLargest));
}

// Calls use(row, floats) for each row of the weight, which may be stored by columns.
template <class Use>
void for_each_row(const WeightView& weight, const Tiles& tiles, Use use) {
  const Table& values = weight.values;
  // An odd number of cache lines keeps the rows in different sets of the L1 cache.
  const int64_t stride = round_up(weight.k, kLanes) | kLanes;
  const Buffer<float> strip(kStrip * stride);
  for (const Range rows : Chunks{{0, weight.n}, kStrip}) {
    if (values.column_stride == 1) {
      for (int64_t row = 0; row < rows.size(); ++row)
        tiles.convert(values.from_row(rows.begin + row).data, values.float_type, strip.data() + row * stride,
                      DType::kFloat32, weight.k);
    } else {
      for (const Range depth : Chunks{{0, weight.k}, kStrip}) {
        int64_t starts[kStrip];
        alignas(kCacheLine) float square[kStrip][kStrip];
        for (int64_t i = 0; i < depth.size(); ++i)
          starts[i] = (depth.begin + i) * values.column_stride + rows.begin;
        tiles.gather_rows(values.data, values.float_type, starts, depth.size(), rows.size(), square[0]);
        for (int64_t row = 0; row < rows.size(); ++row) {
          for (int64_t i = 0; i < depth.size(); ++i)
            strip.data()[row * stride + depth.begin + i] = square[i][row];
        }
      }
    }
    for (int64_t row = 0; row < rows.size(); ++row) use(rows.begin + row, strip.data() + row * stride);
  }
}

WeightView round_to_bf16(const WeightView& weight, const Tiles& tiles) {
  const std::shared_ptr<uint16_t[]> codes(new uint16_t[weight.n * weight.k]);
  for_each_row(weight, tiles, [&](int64_t row, const float* floats) {
    tiles.convert(floats, DType::kFloat32, codes.get() + row * weight.k, DType::kBfloat16, weight.k);
  });
  WeightView view = view_matrix({DType::kBfloat16, {weight.n, weight.k}, codes.get()}, /*k_first=*/false);
  view.storage = codes;
  return view;
}

// These two write a row of a rotated tensor, and return the row's scale.
using RoundRow = float (*)(const float* floats, int64_t k, const Tiles& tiles, float* scratch, uint8_t* out);

float round_to_bytes(const float* floats, int64_t k, const Tiles& tiles, float* scratch, uint8_t* out) {
  const QuantizedRow row =
      tiles.rotated.quantize(floats, k, scratch, reinterpret_cast<int8_t*>(out), kBytes.stored_bytes());
  for (int64_t group = 0; group * kRotation < k; ++group, out += kBytes.stored_bytes()) {
    for (int i = 0; i < kRotation; ++i) out[i] ^= kBytes.centre();
  }
  return row.scale;
}

// The nearest level of 4 bits. Adding the constant rounds, and keeps the loops around this vectorized.
float nearest_level(float x) {
  constexpr float kShifter = 0x1.8p23f;
  const float above_lowest = x > -8 ? x : -8;
  return (above_lowest < 7 ? above_lowest : 7) + kShifter - kShifter;
}

float squared_error(const float* block, float step) {
  const float ratio = 1 / step;
  std::array<float, kSubBlock> errors;
  for (int i = 0; i < kSubBlock; ++i) errors[i] = block[i] - step * nearest_level(block[i] * ratio);
  std::array<float, 4> sums = {};
  for (int first = 0; first < kSubBlock; first += 4) {
    for (int i = 0; i < 4; ++i) sums[i] += errors[first + i] * errors[first + i];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// The code of the sub-scale that loses least, among those that about span the block.
int best_sub_scale(const float* block, const Tiles& tiles) {
  constexpr int kTried = 4;
  const float largest = tiles.largest_magnitude(block, DType::kFloat32, kSubBlock);
  const int first = std::clamp(static_cast<int>(largest / kNibbles.centre()) - 2, 0, 16 - kTried);
  std::array<float, kTried> errors;
  for (int i = 0; i < kTried; ++i) errors[i] = squared_error(block, kNibbles.sub_scale(first + i));
  return first + static_cast<int>(std::ranges::min_element(errors) - errors.begin());
}

float round_to_nibbles(const float* floats, int64_t k, const Tiles& tiles, float* scratch, uint8_t* out) {
  tiles.rotated.rotate(floats, k, scratch);
  const int64_t padded = round_up(k, kRotation);
  const float largest = tiles.largest_magnitude(scratch, DType::kFloat32, padded);
  if (largest < 1 / kLargest) return 0;
  // The block with the largest element gets about the largest sub-scale.
  constexpr float kSpan = 16 * 7.5f;
  const float scale = largest / kSpan;
  for (int64_t i = 0; i < padded; ++i) scratch[i] /= scale;
  for (int64_t index = 0; index < padded / kSubBlock; ++index) {
    const float* block = scratch + index * kSubBlock;
    uint8_t* group = out + index / 2 * kNibbles.stored_bytes();
    const int sub_code = best_sub_scale(block, tiles);
    group[kNibbles.stored_bytes() - 1] |= sub_code << index % 2 * 4;
    const float ratio = 1.0f / kNibbles.sub_scale(sub_code);
    std::array<int, kSubBlock> codes;
    for (int i = 0; i < kSubBlock; ++i)
      codes[i] = static_cast<int>(nearest_level(block[i] * ratio)) + kNibbles.centre();
    uint8_t* words = group + index % 2 * kSubBlock / 2;
    for (int step = 0; step < kBlockSteps; ++step) {
      const CodeField field = kNibbles.field(step, 0);
      for (int i = 0; i < 4; ++i) words[4 * field.word + i] |= codes[4 * step + i] << field.byte_bit;
    }
  }
  return scale;
}

WeightView round_to_rotated(const WeightView& weight, RotatedCodes format, RoundRow round_row,
                            const Tiles& tiles) {
  struct Stored {
    std::vector<uint8_t> codes;
    std::vector<float> scales;
  };
  const Shape shape = {weight.n, ceil_div(weight.k, kRotation), format.stored_bytes()};
  const auto stored = std::make_shared<Stored>();
  stored->codes.resize(shape.count());
  stored->scales.resize(weight.n);
  const Buffer<float> scratch(round_up(weight.k, kRotation));
  for_each_row(weight, tiles, [&](int64_t row, const float* floats) {
    stored->scales[row] =
        round_row(floats, weight.k, tiles, scratch.data(), &stored->codes[row * shape.count(1, 3)]);
  });
  WeightView view = view_rotated_weight(weight.k, {DType::kUint8, shape, stored->codes.data()},
                                        {DType::kFloat32, {weight.n, 1}, stored->scales.data()});
  view.storage = stored;
  return view;
}

}  // namespace

std::string why_not_rounded(const Tensor& weight, int64_t k, Precision precision) {
  if (precision == Precision::kStored) return "";
  if (k < kShortestRow)
    return concat("its weight has K=", k, ", and rounding pays from ", kShortestRow, " on");
  if (precision != Precision::kBf16 && k > kMaxRotatedDepth)
    return concat("its weight has K=", k, ", and the limit for integers is ", kMaxRotatedDepth);
  return is_moderate(weight) ? ""
                             : concat("its weight holds a NaN, an infinity or a number beyond ", kLargest);
}

WeightView round_weight(const WeightView& floats, Precision precision, const Tiles& tiles) {
  switch (precision) {
    case Precision::kBf16:
      return round_to_bf16(floats, tiles);
    case Precision::kInt8:
      return round_to_rotated(floats, kBytes, round_to_bytes, tiles);
    case Precision::kInt4:
      return round_to_rotated(floats, kNibbles, round_to_nibbles, tiles);
    default:
      return floats;
  }
}

}  // namespace catlass::cpu
