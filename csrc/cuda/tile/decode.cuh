// A record's codes to fp16.
#pragma once

#include "cuda/tile/elements.cuh"
#include "cuda/tile/records.h"

namespace catlass::cuda {

// Two of fp16's 1024, whose last bit counts 1. A code in its low bits is added to it for free.
constexpr uint32_t kBase = 0x64006400;

__device__ inline __half2 as_halves(uint32_t bits) { return *reinterpret_cast<__half2*>(&bits); }
__device__ inline uint32_t as_bits(__half2 pair) { return *reinterpret_cast<uint32_t*>(&pair); }

// Where element i of a chunk lies in a word of 4-bit codes, so that masks take out pairs of neighbours.
__device__ inline int nibble_shift(int i) { return 4 * (i / 2) + 16 * (i % 2); }

// A lane's part of a record. `half` is 0 for its row g, and 1 for g + 8.
struct Place {
  int panel, half, lane;

  __device__ static Place of(int row, int group) {
    return {row % kRecordRows / 16, row % 16 / 8, row % 8 * 4 + group};
  }
  // These count bytes. Table 0 is the scales.
  __device__ int vector(int bits, int index) const {
    return (((panel * 2 + half) * (bits / 4) + index) * kWarp + lane) * 16;
  }
  __device__ int pair(int bits, int table) const {
    return code_bytes(bits) + table * kRecordTableBytes + (panel * kWarp + lane) * 4;
  }
};

template <int bits>
class Decoder {
 public:
  static constexpr int kChunkWords = bits / 4;

  __device__ Decoder(const char* record, Place place, bool has_zeros) {
    if constexpr (bits < 16) {
      const auto read = [&](int table) {
        const __half2 pair = *reinterpret_cast<const __half2*>(record + place.pair(bits, table));
        return place.half ? __high2half2(pair) : __low2half2(pair);
      };
      scale_ = read(0);
      zero_ = has_zeros ? read(1) : __float2half2_rn(1024 + (1 << (bits - 1)));
    }
  }

  __device__ uint4 chunk(const uint32_t* words) const {
    if constexpr (bits == 4) {
      return {low_nibbles(words[0]), high_nibbles(words[0]), low_nibbles(words[0] >> 8),
              high_nibbles(words[0] >> 8)};
    } else if constexpr (bits == 8) {
      const auto bytes = [&](int word, int order) { return scaled(__byte_perm(words[word], kBase, order)); };
      return {bytes(0, 0x5150), bytes(0, 0x5352), bytes(1, 0x5150), bytes(1, 0x5352)};
    } else {
      return {words[0], words[1], words[2], words[3]};
    }
  }

 private:
  __device__ static uint32_t on_base(uint32_t word, uint32_t mask) {
    uint32_t pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(word), "r"(mask), "r"(kBase));
    return pair;
  }
  __device__ uint32_t scaled(uint32_t pair) const {
    return as_bits(__hmul2_rn(__hsub2(as_halves(pair), zero_), scale_));
  }
  __device__ uint32_t low_nibbles(uint32_t word) const { return scaled(on_base(word, 0x000f000f)); }
  // (1024 + 16 code) / 16 + (960 - 1024 - zero) is exact.
  __device__ uint32_t high_nibbles(uint32_t word) const {
    const __half2 level = __hfma2(as_halves(on_base(word, 0x00f000f0)), __float2half2_rn(1.0f / 16),
                                  __hsub2(__float2half2_rn(960), zero_));
    return as_bits(__hmul2_rn(level, scale_));
  }

  __half2 scale_, zero_;
};

// Calls body with the bits as a constant.
template <class Body>
void with_bits(int bits, Body body) {
  if (bits == 4) return body(std::integral_constant<int, 4>());
  if (bits == 8) return body(std::integral_constant<int, 8>());
  body(std::integral_constant<int, 16>());
}

}  // namespace catlass::cuda
