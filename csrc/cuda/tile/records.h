// A weight as the GPU keeps it: records of 32 rows by 128 k, each of which one warp multiplies.
//
// A record has two panels of 16 rows. In a panel, lane 4g + t owns the 32 k from 32t on, of the rows g and g
// + 8, and so needs one pair of scales. A record holds
//   codes  [panel][row g, g + 8][bits / 4 vectors][lane] of 16 bytes,
//   scales [panel][lane] pairs of fp16, unless the codes are fp16 themselves, and
//   zeros  [panel][lane] pairs of fp16, each 1024 plus the zero point, if there are any.
// Each row is scaled by a power of two into fp16's range, and its factor undoes that.
#pragma once

#include <cstdint>

namespace catlass::cuda {

constexpr int kRecordRows = 32;
constexpr int kRecordDepth = 128;
constexpr int kRecordTableBytes = 256;
// Rows are padded to two records.
constexpr int kWeightRowUnit = 2 * kRecordRows;

constexpr int code_bytes(int bits) { return kRecordRows * kRecordDepth * bits / 8; }

struct Records {
  char* data;  // [rows / 32][steps]
  float* factors;
  int n;
  int steps;
  int bits;  // 4, 8, or 16 for fp16
  int has_zeros;
  int64_t is_rotated;  // if so, the codes are levels and the scales are sub-scales, in the rotated basis

  constexpr int record_bytes() const {
    return code_bytes(bits) + kRecordTableBytes * ((bits < 16) + has_zeros);
  }
  constexpr char* record(int unit, int step) const {
    return data + (int64_t{unit} * steps + step) * record_bytes();
  }
};

}  // namespace catlass::cuda
