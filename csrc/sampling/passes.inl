// Builds a Passes table over the registers of one instruction set.
//
// That set's file includes this inside an unnamed namespace, so that code built with its flags is never
// linked into a caller on an older CPU. The file must first define:
//
//   Floats, Ints, Words   one register of float, int32_t and uint32_t
//   max, largest_lane     for values that are not NaN
//   store_side<Side>      stores the lanes on that side of a pivot side by side, and returns their number.
//   May
//                         write a whole register.

constexpr int kWidth = sizeof(Floats) / sizeof(float);
constexpr int kSumLanes = 16;
constexpr float kInfinity = __builtin_inff();

Floats splat(float value) { return value - Floats{}; }

Floats load(const float* from) {
  Floats values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

void store(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

Words lane_numbers() {
  Words numbers = {};
  for (int lane = 0; lane < kWidth; ++lane) numbers[lane] = lane;
  return numbers;
}

// Calls use(block, index of its first value). The last block is filled up with `padding`.
template <class Use>
[[gnu::always_inline]] inline void for_each_block(const float* values, int64_t count, float padding,
                                                  Use use) {
  float padded[kBlock];
  for (int64_t first = 0; first < count; first += kBlock) {
    const float* block = values + first;
    if (__builtin_expect(count - first < kBlock, 0)) {
      for (float& value : padded) value = padding;
      __builtin_memcpy(padded, block, (count - first) * sizeof(float));
      block = padded;
    }
    use(block, first);
  }
}

float block_maxima(const float* logits, int64_t count, float* maxima) {
  Floats overall = splat(-kInfinity);
  Ints has_nan = {};
  for_each_block(logits, count, -kInfinity, [&](const float* block, int64_t first) {
    Floats largest = splat(-kInfinity);
    for (int i = 0; i < kBlock; i += kWidth) {
      const Floats values = load(block + i);
      has_nan |= values != values;
      largest = max(largest, values);
    }
    maxima[first / kBlock] = largest_lane(largest);
    overall = max(overall, largest);
  });
  for (int lane = 0; lane < kWidth; ++lane) {
    if (has_nan[lane]) return __builtin_nanf("");
  }
  return largest_lane(overall);
}

void mask(const float* logits, int64_t count, const uint8_t* bits, float* out) {
  const Words lane_bits = (Words{} + 1) << lane_numbers();
  for_each_block(logits, count, -kInfinity, [&](const float* block, int64_t first) {
    uint64_t allowed = 0;
    if (count - first >= kBlock) {
      __builtin_memcpy(&allowed, bits + first / 8, sizeof allowed);
    } else {
      for (int64_t i = 0; first + i < count; i += 8) allowed |= uint64_t{bits[(first + i) / 8]} << i;
    }
    for (int i = 0; i < kBlock; i += kWidth) {
      const Ints is_allowed = (lane_bits & static_cast<uint32_t>(allowed >> i)) != 0;
      store(out + first + i, is_allowed ? load(block + i) : splat(-kInfinity));
    }
  });
}

// 2^x for x <= 0, within a relative 3e-7, and exactly 1 for 0. Stops at 2^-100, since subnormals are slow.
Floats power_of_two(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
  const Floats clamped = max(x, splat(-100));
  const Floats rounded = clamped + kRounder;
  const Floats fraction = clamped - (rounded - kRounder);
  // A minimax polynomial, in pairs of terms that need not wait for each other.
  const Floats square = fraction * fraction;
  const Floats low = 1.0f + 0.693146978f * fraction;
  const Floats middle = 0.240222421f + 0.0555073375f * fraction;
  const Floats high = 0.00967151305f + 0.00132647273f * fraction;
  const Floats series = low + square * (middle + square * high);
  return Floats(Words(series) + (Words(rounded) << 23));
}

double total_weight(const float* logits, int64_t count, Scaling scaling) {
  // Sums in fp32 stay accurate over this many values.
  constexpr int64_t kStretch = 8 * kBlock;
  const float scale = scaling.scale * 1.44269504f;
  double totals[kSumLanes] = {};
  for (int64_t first = 0; first < count; first += kStretch) {
    Floats sums[kSumLanes / kWidth] = {};
    const int64_t size = count - first < kStretch ? count - first : kStretch;
    for_each_block(logits + first, size, -kInfinity, [&](const float* block, int64_t) {
#pragma GCC unroll 16
      for (int i = 0; i < kBlock; i += kWidth)
        sums[i % kSumLanes / kWidth] += power_of_two((load(block + i) - scaling.largest) * scale);
    });
    float lanes[kSumLanes];
    __builtin_memcpy(lanes, sums, sizeof lanes);
    for (int lane = 0; lane < kSumLanes; ++lane) totals[lane] += lanes[lane];
  }
  double total = 0;
  for (const double part : totals) total += part;
  return total;
}

template <Side kSide>
int64_t keep_side(const float* values, int64_t count, float pivot, float* out) {
  float* end = out;
  // NaN lies on no side.
  for_each_block(values, count, __builtin_nanf(""), [&](const float* block, int64_t) {
    for (int i = 0; i < kBlock; i += kWidth) end += store_side<kSide>(end, load(block + i), splat(pivot));
  });
  return end - out;
}

int64_t keep(const float* values, int64_t count, Side side, float pivot, float* out) {
  if (side == Side::kBelow) return keep_side<Side::kBelow>(values, count, pivot, out);
  if (side == Side::kAtLeast) return keep_side<Side::kAtLeast>(values, count, pivot, out);
  return keep_side<Side::kAbove>(values, count, pivot, out);
}

// At least Noise::gumbel of each token. For a uniform u, that noise is below -ln u. A float's bits, read as
// an integer, are 2^23 * (127 + its base-2 logarithm), or slightly less.
Floats noise_bound(const Noise& noise, Words tokens) {
  constexpr float kLn2 = 0.693147181f;
  constexpr float kRoundingMargin = 1e-3f;
  const Floats uniform = __builtin_convertvector(Ints(noise.bits(tokens)), Floats) + 0.5f;
  const Floats logarithm = __builtin_convertvector(Ints(uniform), Floats) * (kLn2 * 0x1p-23f);
  return ((127 + Noise::kBits) * kLn2 + kRoundingMargin) - logarithm;
}

float score_bounds(const float* logits, int64_t count, int32_t first_token, float floor, Scaling scaling,
                   const Noise& noise, float (&bounds)[kBlock]) {
  Floats largest = splat(-kInfinity);
  for_each_block(logits, count, -kInfinity, [&](const float* block, int64_t) {
    for (int i = 0; i < kBlock; i += kWidth) {
      const Floats values = load(block + i);
      const Words tokens = lane_numbers() + static_cast<uint32_t>(first_token + i);
      const Floats scores = (values - scaling.largest) * scaling.scale + noise_bound(noise, tokens);
      const Floats kept = values >= floor ? scores : splat(-kInfinity);
      store(bounds + i, kept);
      largest = max(largest, kept);
    }
  });
  return largest_lane(largest);
}

constexpr Passes kPasses = {block_maxima, mask, total_weight, keep, score_bounds};
