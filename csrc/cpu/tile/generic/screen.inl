// Making a screen, and reading its products. It uses the registers of rotated.inl.

// Calls use(i, level) for the 32 levels of a block of raised bytes, in one register's columns.
template <class Use>
CATLASS_INLINE void for_each_level(const uint8_t* block, Use use) {
  CATLASS_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    const RegisterWords four = load_register(block + step * kVectorBytes);
    CATLASS_UNROLL
    for (int byte = 0; byte < 4; ++byte) use(step, byte, RegisterInts(four >> 8 * byte & 255) - 128);
  }
}

// At 3 bits the levels are the odd numbers up to 7, times a sub-scale up to 16, times this.
constexpr float kCoarseUnit = 1.5f;

void coarsen(const uint8_t* bytes, int64_t blocks, uint8_t* panel, float* errors) {
  constexpr RotatedCodes kCodes = {3};
  const auto floats = [](RegisterInts x) { return __builtin_convertvector(x, RegisterFloats); };
  const auto clamp = [](RegisterInts x, int top) { return x < 0 ? 0 : x > top ? top : x; };
  const int64_t sub_vectors = (blocks + 7) / 8;
  __builtin_memset(panel + kVectorBytes, 0, sub_vectors * kVectorBytes);
  for (int column = 0; column < kVectorBytes; column += Register::kBytes) {
    RegisterFloats given = {}, shared = {}, kept = {};  // sums of products of the old and the new levels
    uint8_t *subs = panel + kVectorBytes + column, *out = subs + sub_vectors * kVectorBytes;
    for (int64_t index = 0; index < blocks; ++index, out += kCodes.bits * kVectorBytes) {
      const uint8_t* block = bytes + index * kSubBlock * kLanes + column;
      RegisterInts sizes = {};
      for_each_level(block, [&](int, int, RegisterInts level) { sizes += level < 0 ? -level : level; });
      // For normal numbers, the best levels are the odd multiples of 0.367 times their mean size.
      const RegisterInts sub_code = clamp(
          __builtin_convertvector(floats(sizes) * (0.367f / kSubBlock / kCoarseUnit) - 0.5f, RegisterInts),
          15);
      const RegisterFloats sub = floats(kCodes.sub_scale(sub_code)), ratio = 0.5f / kCoarseUnit / sub;
      RegisterWords words[kCodes.bits] = {};
      for_each_level(block, [&](int step, int byte, RegisterInts level) {
        const RegisterFloats old = floats(level);
        const RegisterInts code = clamp(__builtin_convertvector(old * ratio + 4.0f, RegisterInts), 7);
        const RegisterFloats fresh = floats(2 * code - 7) * sub;
        given += old * old, shared += old * fresh, kept += fresh * fresh;
        CATLASS_UNROLL
        for (int part = 0; part < 2; ++part) {
          const CodeField field = kCodes.field(step, part);
          words[field.word] |= RegisterWords(code >> field.place & ((1 << field.width) - 1))
                               << (field.from + 8 * byte);
        }
      });
      for (int word = 0; word < kCodes.bits; ++word) store_register(out + word * kVectorBytes, words[word]);
      uint8_t* own = subs + index / 8 * kVectorBytes;
      store_register(own, load_register(own) | RegisterWords(sub_code) << int(index % 8) * 4);
    }
    // This factor leaves an error at right angles to the weight, so that a large product is not shrunk.
    const RegisterFloats factor = shared > 0 ? given / shared : 0,
                         scales = load_register<RegisterFloats>(panel + column);
    const RegisterFloats variance = (factor * factor * kept - given) / static_cast<float>(blocks * kSubBlock);
    store_register(panel + column, scales * factor);
    for (int lane = 0; lane < kRegisterLanes; ++lane)
      errors[column / 4 + lane] =
          __builtin_sqrtf(__builtin_fabsf(variance[lane])) * __builtin_fabsf(scales[lane]);
  }
}

int64_t place_of_largest(const float* x, int64_t count) {
  constexpr int64_t kRun = 16 * kLanes;
  int64_t best = 0, first = 0;
  for (float largest = -kFloatMax; first + kRun <= count; first += kRun) {
    Vec highest = splat(-kFloatMax);
    CATLASS_UNROLL
    for (int i = 0; i < kRun; i += kLanes) highest = max(load(x + first + i), highest);
    if (const float own = max_lanes(highest); own > largest) largest = own, best = first;
  }
  for (int64_t i = best, end = smaller(best + kRun, first); i < end; ++i) best = x[i] > x[best] ? i : best;
  for (int64_t i = first; i < count; ++i) best = x[i] > x[best] ? i : best;
  return best;
}

void flag_reaching(const float* x, const float* errors, float margin, float least, int64_t count,
                   uint8_t* flags) {
  for (int64_t first = 0; first < count; first += kStrip) {
    const auto reach = [&](int64_t i) { return fma(load(errors + i), splat(margin), load(x + i)); };
    const bool is_whole = first + kStrip <= count;
    if (is_whole && max_lanes(max(max(reach(first), reach(first + kLanes)),
                                  max(reach(first + 2 * kLanes), reach(first + 3 * kLanes)))) < least)
      continue;
    for (int64_t i = first; i < smaller(first + kStrip, count); i += kLanes)
      flags[i / kLanes] |= !is_whole || !(max_lanes(reach(i)) < least);
  }
}
