// Scales one warp's 16 rows of sums, and stores them.
#pragma once

#include "cuda/tile/elements.cuh"

namespace catlass::cuda {

// 16-bit results pass through shared memory, 64 columns at a time, to leave in whole cache lines.
constexpr int kPassColumns = 64;
constexpr int kPassPitch = 2 * kPassColumns + 16;
constexpr int kPassBytes = 16 * kPassPitch;

struct TileStore {
  void* y;  // at the warp's first row and column
  int64_t ldy;
  int rows, columns;        // that are left from there
  const float2* by_column;  // the scale and the bias
  float by_row[2];

  template <class Sum, int count>
  __device__ void run(const Sum (&sums)[count], DType type, char* pass) const {
    const bool whole = (reinterpret_cast<uintptr_t>(y) % 16 | ldy % Chunk::kSize |
                        min(columns, 2 * count) % Chunk::kSize) == 0;
    if (whole && type == DType::kFloat16) return in_passes<DType::kFloat16>(sums, pass);
    if (whole && type == DType::kBfloat16) return in_passes<DType::kBfloat16>(sums, pass);
    if (whole && type == DType::kFloat32) return in_pairs(sums);
    one_by_one(sums, type, reinterpret_cast<Sum*>(pass));
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static float scaled(float sum, float2 column, float row) {
    return fmaf(sum * column.x, row, column.y);
  }

  // Of the lane's two columns among the 8 from 8j on.
  template <class Sum, int count>
  __device__ float2 pair(const Sum (&sums)[count], int j, int half) const {
    const float4 both = reinterpret_cast<const float4*>(by_column)[4 * j + lane() % 4];
    return {scaled(sums[4 * j + 2 * half], {both.x, both.y}, by_row[half]),
            scaled(sums[4 * j + 2 * half + 1], {both.z, both.w}, by_row[half])};
  }

  template <DType type, class Sum, int count>
  __device__ void in_passes(const Sum (&sums)[count], char* pass) const {
#pragma unroll
    for (int first = 0; first < 2 * count; first += kPassColumns) {
      uint32_t packed[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 values = pair(sums, first / 8 + i / 2, i % 2);
        packed[i] = pack_pair<type>(values.x, values.y);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i)
        reinterpret_cast<uint32_t*>(pass + (lane() / 4 + i % 2 * 8) * kPassPitch)[i / 2 * 4 + lane() % 4] =
            packed[i];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 4 * i + lane() / 8, column = first + lane() % 8 * Chunk::kSize;
        const uint4 chunk = reinterpret_cast<const uint4*>(pass + row * kPassPitch)[lane() % 8];
        if (row < rows && column < columns)
          *reinterpret_cast<uint4*>(static_cast<uint16_t*>(y) + row * ldy + column) = chunk;
      }
      __syncwarp();
    }
  }

  template <class Sum, int count>
  __device__ void in_pairs(const Sum (&sums)[count]) const {
#pragma unroll
    for (int i = 0; i < count / 2; ++i) {
      const int row = lane() / 4 + i % 2 * 8, column = i / 2 * 8 + lane() % 4 * 2;
      if (row < rows && column < columns)
        *reinterpret_cast<float2*>(static_cast<float*>(y) + row * ldy + column) = pair(sums, i / 2, i % 2);
    }
  }

  // Any type and any edge. Passing the sums through shared memory lets the loop over them stay rolled up.
  template <class Sum, int count>
  __device__ void one_by_one(const Sum (&sums)[count], DType type, Sum* pass) const {
#pragma unroll
    for (int first = 0; first < count; first += 16) {
#pragma unroll
      for (int i = 0; i < 16; ++i) pass[i * kWarp + lane()] = sums[first + i];
#pragma unroll 1
      for (int i = 0; i < 16; ++i) {
        const int row = lane() / 4 + i % 4 / 2 * 8, column = (first + i) / 4 * 8 + lane() % 4 * 2 + i % 2;
        if (row >= rows || column >= columns) continue;
        const Sum sum = pass[i * kWarp + lane()];
        const float value = scaled(sum, by_column[column], i % 4 / 2 ? by_row[1] : by_row[0]);
        if (type == DType::kInt32) {
          static_cast<int*>(y)[row * ldy + column] = sum;
        } else if (type == DType::kInt8) {
          static_cast<int8_t*>(y)[row * ldy + column] = min(max(__float2int_rn(value), -128), 127);
        } else {
          store_float(y, type, row * ldy + column, value);
        }
      }
    }
  }
};

}  // namespace catlass::cuda
