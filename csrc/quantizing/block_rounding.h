// The inner loop of calibration's GPTQ: rounds one block of columns with several scales, and keeps the best.
#pragma once

#include <cstdint>
#include <span>

namespace catlass::quantizing {

constexpr int kBlockColumns = 32;

// Matrices are stored by columns, so each has the rows as its last axis. The last column is rounded first.
struct BlockRounding {
  int64_t rows;
  int64_t candidates;
  // Sorted. They must be evenly spaced, or be those of a small float type.
  std::span<const float> levels;
  const float* original;  // [32, rows]
  const float* updated;   // [32, rows]: the same, once it has taken over the errors of earlier blocks
  const float* scales;    // [candidates, rows]
  const float* shares;    // [32, 32]: at [i, j] with i > j, how much of column i's error column j takes over
  const float* costs;     // [32]: of a unit error in each column
  float* chosen_levels;   // [32, rows]
  float* chosen_scales;   // [rows]
  float* errors;          // [32, rows]: the original less its rounded values
};

void round_block(const BlockRounding& block);

}  // namespace catlass::quantizing
