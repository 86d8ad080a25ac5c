// The tensor cores. A group of four warps multiplies 64 rows by 32 bytes of depth at a time.
//
// Tiles in shared memory have rows of 128 bytes, whose 16-byte chunks are swizzled. Lane 4g + t of a warp
// holds sums[4j + 2h + i] for the warp's row g + 8h and the column 8j + 2t + i.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace catlass::cuda {

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;
constexpr int kRowBytes = 128;
constexpr int kDepthBytes = 32;
constexpr int kTileAlignment = 8 * kRowBytes;

// Of a tile of `rows`, whose wider rows continue in further tiles.
__device__ inline uint32_t swizzled(int rows, int row, int chunk) {
  return (chunk / 8 * rows + row) * kRowBytes + (chunk % 8 ^ row % 8) * 16;
}

// Adding bytes / 16 moves it. `next_tile` matters only where a tile's rows are the depth.
__device__ inline uint64_t describe_tile(uint32_t address, uint32_t next_tile = 16) {
  return (address & 0x3ffff) >> 4 | uint64_t{next_tile >> 4} << 16 | uint64_t{kTileAlignment >> 4} << 32 |
         uint64_t{1} << 62;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int still_running>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(still_running) : "memory");
}

// Keeps the compiler from moving these registers' uses across this point.
template <class T, int count>
__device__ void pin(T (&registers)[count]) {
#pragma unroll
  for (int i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}

// clang-format off
#define SUMS_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SUMS_16(c, i) SUMS_4(c, i), SUMS_4(c, i + 4), SUMS_4(c, i + 8), SUMS_4(c, i + 12)
#define SUMS_32(c, i) SUMS_16(c, i), SUMS_16(c, i + 16)
#define SUMS_64(c, i) SUMS_32(c, i), SUMS_32(c, i + 32)
#define SUMS_128(c, i) SUMS_64(c, i), SUMS_64(c, i + 64)
#define TEN(d) ",%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9"
#define FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define LIST_16 FIRST_10 ",%10,%11,%12,%13,%14,%15"
#define LIST_32 FIRST_10 TEN(1) TEN(2) ",%30,%31"
#define LIST_64 FIRST_10 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) ",%60,%61,%62,%63"
#define LIST_128 FIRST_10 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
  ",%120,%121,%122,%123,%124,%125,%126,%127"

#define FROM_SHARED(count, shape, c, operands, flag, rest) \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0; wgmma.mma_async.sync.aligned." shape \
               " {" LIST_##count "}, " operands ", adds" rest "; }" \
               : SUMS_##count(c, 0) : "l"(a), "l"(b), "r"(int{adds}))
#define FROM_REGISTERS(count, shape, operands) \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" LIST_##count "}, " operands ", 1, 1, 1, 1;" \
               : SUMS_##count("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define HALVES_FROM_SHARED(t) \
  if constexpr (count == 16) FROM_SHARED(16, "m64n32k16.f32" t t, "+f", "%16, %17", "%18", ", 1, 1, 0, 0"); \
  if constexpr (count == 32) FROM_SHARED(32, "m64n64k16.f32" t t, "+f", "%32, %33", "%34", ", 1, 1, 0, 0"); \
  if constexpr (count == 64) FROM_SHARED(64, "m64n128k16.f32" t t, "+f", "%64, %65", "%66", ", 1, 1, 0, 0"); \
  if constexpr (count == 128) FROM_SHARED(128, "m64n256k16.f32" t t, "+f", "%128, %129", "%130", ", 1, 1, 0, 0");
#define HALVES_FROM_REGISTERS(t) \
  if constexpr (count == 32) FROM_REGISTERS(32, "m64n64k16.f32" t t, "{%32, %33, %34, %35}, %36"); \
  if constexpr (count == 64) FROM_REGISTERS(64, "m64n128k16.f32" t t, "{%64, %65, %66, %67}, %68"); \
  if constexpr (count == 128) FROM_REGISTERS(128, "m64n256k16.f32" t t, "{%128, %129, %130, %131}, %132");

// sums (+)= A * B^T, where both are tiles whose rows run along the depth.
template <DType type, class Sum, int count>
__device__ void multiply(Sum (&sums)[count], uint64_t a, uint64_t b, bool adds) {
  if constexpr (type == DType::kFloat16) {
    HALVES_FROM_SHARED(".f16")
  } else if constexpr (type == DType::kBfloat16) {
    HALVES_FROM_SHARED(".bf16")
  } else if constexpr (type == DType::kInt8) {
    static_assert(count == 128);
    FROM_SHARED(128, "m64n256k32.s32.s8.s8", "+r", "%128, %129", "%130", "");
  } else {
    static_assert(type == DType::kFloat8E4M3 && count == 64);
    FROM_SHARED(64, "m64n128k32.f32.e4m3.e4m3", "+f", "%64, %65", "%66", ", 1, 1");
  }
}

// sums += A * B, where A is four registers laid out like sums, and B's rows are the depth.
template <DType type, int count>
__device__ void multiply_held(float (&sums)[count], const uint32_t* a, uint64_t b) {
  static_assert(count == 32 || count == 64 || count == 128);
  if constexpr (type == DType::kFloat16) {
    HALVES_FROM_REGISTERS(".f16")
  } else {
    HALVES_FROM_REGISTERS(".bf16")
  }
}
// clang-format on

// One warp: 16 rows of fp16 by 8 columns, over a depth of 16. `upper` is of row g, and `lower` of row g + 8.
__device__ inline void multiply_small(float (&sums)[4], uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : SUMS_4("+f", 0)
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

}  // namespace catlass::cuda
