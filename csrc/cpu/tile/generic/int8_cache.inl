// Writes and reads an int8 cache, and packs its blocks for int8_attention.inl. It uses the registers of
// rotated.inl.

using RegisterBytes = uint8_t __attribute__((vector_size(Register::kBytes)));

constexpr float kLog2E = 1.44269504f;

// Where a dot product can take the weights' codes unsigned, it reads the values as they are stored. Otherwise
// the codes are centred on kMiddleWeight, and the values are 128 above their levels, as Dot<8> wants them.
template <class D = Dot<8>>
constexpr bool kTakesUnsigned = requires { &D::add_unsigned; };
constexpr uint32_t kSignBits = 0x80808080u;
constexpr uint32_t kValueFlip = kTakesUnsigned<> ? 0 : kSignBits;

void widen_cached(const uint8_t* stored, int64_t size, float* out) {
  int64_t d = 0;
  for (; d + kLanes <= size; d += kLanes)
    store(out + d, load_int8(stored + d) * splat(widen_cache_scale(stored[size + d / kCacheBlock])));
  for (; d < size; ++d)
    out[d] = static_cast<int8_t>(stored[d]) * widen_cache_scale(stored[size + d / kCacheBlock]);
}

// Stores the group of a key or value that starts at element `first`.
CATLASS_INLINE void narrow_group(Vec low, Vec high, int64_t first, int64_t size, int8_t* stored) {
  const Vec zero = splat(0);
  const float largest = max_lanes(max(max(low, zero - low), max(high, zero - high)));
  const float nan_or_zero = sum_lanes(fma(low, zero, high * zero));
  const uint8_t byte = narrow_cache_scale((largest + nan_or_zero) / 127);
  const float scale = widen_cache_scale(byte);
  stored[size + first / kCacheBlock] = static_cast<int8_t>(byte);
  int8_t padded[kCacheBlock];
  const bool is_whole = first + kCacheBlock <= size;
  int8_t* codes = is_whole ? stored + first : padded;
  round_to_int8(codes, scale == scale ? low / splat(scale) : zero);
  round_to_int8(codes + kLanes, scale == scale ? high / splat(scale) : zero);
  if (!is_whole) __builtin_memcpy(stored + first, padded, size - first);
}

void narrow_cached(const float* x, int64_t size, int8_t* stored) {
  for (int64_t first = 0; first < size; first += kCacheBlock) {
    narrow_group(load_until(x, DType::kFloat32, first, size),
                 load_until(x, DType::kFloat32, first + kLanes, size), first, size, stored);
  }
}

void narrow_centred(const CentredRows& given) {
  const CentredRows job = given;
  const auto part = [&](int64_t row, int64_t first) {
    return load_until(job.rows + row * job.stride, DType::kFloat32, first, job.size);
  };
  const int64_t averaged = job.averaged.end - job.averaged.begin;
  for (int64_t first = 0; first < job.size; first += kCacheBlock) {
    Vec low = splat(0);
    Vec high = splat(0);
    for (int64_t row = job.averaged.begin; row < job.averaged.end; ++row) {
      low = low + part(row, first);
      high = high + part(row, first + kLanes);
    }
    const Vec share = splat(averaged > 0 ? 1.0f / static_cast<float>(averaged) : 0.0f);
    low = low * share;
    high = high * share;
    store(job.mean + first, low);
    if (first + kLanes < job.size) store(job.mean + first + kLanes, high);
    for (int64_t row = 0; row < job.count; ++row) {
      narrow_group(part(row, first) - low, part(row, first + kLanes) - high, first, job.size,
                   job.stored + row * job.stored_stride);
    }
  }
}

CATLASS_INLINE void fetch_line(Upcoming& next) {
  if (next.fetched >= next.bytes) return;
  __builtin_prefetch(next.keys + next.fetched, 0, 1);
  __builtin_prefetch(next.values + next.fetched, 0, 1);
  next.fetched += kVectorBytes;
}

// Takes elements from a and b in turn, out of the lower or upper half of each 16 bytes.
template <int Half, class T, int... I>
CATLASS_INLINE T interleave(T a, T b, std::integer_sequence<int, I...>) {
  constexpr int kAll = sizeof...(I), kPart = 16 / sizeof a[0];
  return __builtin_shufflevector(a, b,
                                 (I % 2 * kAll + I / kPart * kPart + Half * kPart / 2 + I % kPart / 2)...);
}

// Deals the words to the 16-byte parts in turn, so that interleaving within parts leaves them in order.
template <int... I>
CATLASS_INLINE RegisterBytes deal_words(RegisterWords x, std::integer_sequence<int, I...>) {
  return RegisterBytes(__builtin_shufflevector(x, x, (I % 4 * (kRegisterLanes / 4) + I / 4)...));
}

// out[4 * d + j] = rows[j][first + d] ^ kValueFlip, for 64 values of d.
CATLASS_INLINE void interleave_values(const uint8_t* const* rows, int64_t first, uint8_t* out) {
  constexpr auto kBytes = std::make_integer_sequence<int, Register::kBytes>();
  constexpr auto kHalves = std::make_integer_sequence<int, Register::kBytes / 2>();
  CATLASS_UNROLL
  for (int byte = 0; byte < kVectorBytes; byte += Register::kBytes) {
    RegisterBytes dealt[4];
    CATLASS_UNROLL
    for (int j = 0; j < 4; ++j)
      dealt[j] = deal_words(load_register(rows[j] + first + byte) ^ kValueFlip,
                            std::make_integer_sequence<int, kRegisterLanes>());
    const auto store_pairs = [&](RegisterBytes front, RegisterBytes back, uint8_t* to) {
      store_register(to, interleave<0>(RegisterHalves(front), RegisterHalves(back), kHalves));
      store_register(to + Register::kBytes,
                     interleave<1>(RegisterHalves(front), RegisterHalves(back), kHalves));
    };
    store_pairs(interleave<0>(dealt[0], dealt[1], kBytes), interleave<0>(dealt[2], dealt[3], kBytes),
                out + 4 * byte);
    store_pairs(interleave<1>(dealt[0], dealt[1], kBytes), interleave<1>(dealt[2], dealt[3], kBytes),
                out + 4 * byte + 2 * Register::kBytes);
  }
}

// Packs the codes of the 16 keys and values from `first` on.
CATLASS_INLINE void pack_codes(const StoredKeys& stored, int first, const Int8Keys& out, Upcoming& next) {
  const int64_t* offsets = stored.offsets + first;
  for (int64_t d = 0; d < out.width; d += kVectorBytes) {
    Vec square[kLanes];
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      RegisterWords flipped[kPanelRegisters];
      CATLASS_UNROLL
      for (int i = 0; i < kPanelRegisters; ++i)
        flipped[i] = load_register(stored.keys + offsets[j] + d + i * Register::kBytes) ^ kSignBits;
      square[j] = __builtin_bit_cast(Vec, flipped);
      if (j % 4 == 0) fetch_line(next);
    }
    transpose(square, reinterpret_cast<float*>(out.keys + (first * out.width + d * kLanes)));
    CATLASS_UNROLL
    for (int j = 0; j < kLanes; j += 4) {
      const uint8_t* const rows[] = {stored.values + offsets[j], stored.values + offsets[j + 1],
                                     stored.values + offsets[j + 2], stored.values + offsets[j + 3]};
      interleave_values(rows, d, out.values + ((first + j) * out.width + 4 * d));
      fetch_line(next);
    }
  }
}

// What centring the weights' codes takes from the product with the 16 values from `first` on.
CATLASS_INLINE void sum_values(int first, const Int8Keys& out) {
  using D = Dot<8>;
  static constexpr Int8Group kMiddles = {
      {kMiddleWeight, kMiddleWeight, kMiddleWeight, kMiddleWeight}, 0, 0, {0, -128 * kLanes * kMiddleWeight}};
  const auto four = D::activations(kMiddles.codes);
  for (int64_t d = 0; d < out.width; d += kLanes) {
    const uint8_t* codes = out.values + (first * out.width + 4 * d);
    D::Sum sum = D::first(D::weights(codes, false), four, kMiddles);
    CATLASS_UNROLL
    for (int j = 4; j < kLanes; j += 4) sum = D::add(sum, D::weights(codes + j * out.width, false), four);
    store(out.value_sums + first / kLanes * out.width + d, D::total(sum, kMiddles));
  }
}

// log2(x) within 1e-6, for a positive and normal x.
CATLASS_INLINE RegisterFloats binary_log(RegisterFloats x) {
  constexpr int32_t kRootOfHalf = __builtin_bit_cast(int32_t, 0.70710678f);
  const RegisterInts exponent = (RegisterInts(x) - kRootOfHalf) >> 23;
  const RegisterFloats rest = RegisterFloats(RegisterWords(x) - (RegisterWords(exponent) << 23));
  const RegisterFloats z = (rest - 1) / (rest + 1);
  const RegisterFloats square = z * z;
  const RegisterFloats series = 1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7)));
  return __builtin_convertvector(exponent, RegisterFloats) + z * series * (2 * kLog2E);
}

// Decodes the scales of all the keys and values. The byte of a NaN gives a large number, and the key's
// log_step becomes NaN in its place. That spoils only the rows that see the key.
CATLASS_INLINE void pack_scales(const StoredKeys& stored, const Int8Keys& out, Upcoming& next) {
  constexpr uint32_t kNanBits = kLowestCacheScale + (255 << 20);
  for (int64_t group = 0; group < out.groups; group += 2) {
    // Of an odd number of groups, the last is read together with the byte before it.
    const int64_t pair = smaller(group, out.groups - 2);
    alignas(64) uint32_t key_bytes[kKeyBlock];
    alignas(64) uint32_t value_bytes[kKeyBlock];
    for (int key = stored.first; key < stored.last; key += 8) {
      CATLASS_UNROLL
      for (int j = key; j < key + 8; ++j) {
        key_bytes[j] = load_register<uint16_t>(stored.keys + stored.offsets[j] + out.size + pair);
        value_bytes[j] = load_register<uint16_t>(stored.values + stored.offsets[j] + out.size + pair);
      }
      fetch_line(next);
    }
    for (int64_t own = group; own < pair + 2; ++own) {
      const auto widen = [shift = static_cast<int>(8 * (own - pair))](const uint32_t* bytes) {
        return ((((load_register(bytes) >> shift) & 255) ^ 128) << 20) + kLowestCacheScale;
      };
      for (int key = stored.first; key < stored.last; key += kRegisterLanes) {
        store_register(out.key_scales + own * kKeyBlock + key, widen(key_bytes + key));
        store_register(out.value_scales + own * kKeyBlock + key, widen(value_bytes + key));
      }
    }
  }
  for (int key = stored.first; key < stored.last; key += kRegisterLanes) {
    // Positive floats compare as their bits do.
    RegisterWords top_key = {};
    RegisterWords top_value = {};
    for (int64_t group = 0; group < out.groups; ++group) {
      const RegisterWords key_scale = load_register(out.key_scales + group * kKeyBlock + key);
      const RegisterWords value_scale = load_register(out.value_scales + group * kKeyBlock + key);
      top_key = key_scale > top_key ? key_scale : top_key;
      top_value = value_scale > top_value ? value_scale : top_value;
      store_register(out.key_scales + group * kKeyBlock + key, RegisterFloats(key_scale) * kLog2E);
    }
    const RegisterFloats inverse_step = static_cast<float>(kTopWeight) / RegisterFloats(top_value);
    const RegisterFloats factor = inverse_step * RoughExp2::kFactor;
    for (int64_t group = 0; group < out.groups; ++group) {
      float* scales = out.value_scales + group * kKeyBlock + key;
      store_register(scales, load_register<RegisterFloats>(scales) * factor);
    }
    const RegisterInts is_nan = (top_key == kNanBits) | (top_value == kNanBits);
    store_register(out.inverse_steps + key, factor);
    store_register(out.log_steps + key, RegisterInts(-binary_log(inverse_step)) | is_nan);
    fetch_line(next);
  }
}

void pack_int8_block(const StoredKeys& given, const Int8Keys& into, Upcoming& upcoming) {
  const StoredKeys stored = given;
  const Int8Keys out = into;
  Upcoming next = upcoming;
  for (int first = stored.first; first < stored.last; first += kLanes) {
    pack_codes(stored, first, out, next);
    if constexpr (!kTakesUnsigned<>) sum_values(first, out);
  }
  pack_scales(stored, out, next);
  upcoming = next;
}
