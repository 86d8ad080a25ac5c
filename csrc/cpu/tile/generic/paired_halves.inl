// transpose_halves for a vector layer that has split_halves, which stores the low 16 bits of each lane and
// then the high ones. Pairs of elements are transposed as 32-bit words, and then pulled apart.

CATLASS_INLINE void transpose_halves(const uint16_t* const (&rows)[kLanes], int64_t first, uint16_t* to) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int j = 0; j < kLanes; ++j) square[j] = load(reinterpret_cast<const float*>(rows[j] + first));
  alignas(64) float pairs[kLanes * kLanes];
  transpose(square, pairs);
#pragma GCC unroll 16
  for (int j = 0; j < kLanes; ++j) split_halves(to + 2 * j * kLanes, load(pairs + j * kLanes));
}
