// Exact integer products over the whole of K.

uint32_t pack_exact(const uint8_t* __restrict a, uint8_t flip, int64_t count, int64_t padded, int32_t* out) {
  const auto at = [&](int64_t k) { return static_cast<int8_t>(a[k] ^ flip); };
  __builtin_memset(out, 0, padded * ExactDot::kWords);
  uint32_t sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += at(k);
  if constexpr (ExactDot::kWords == 1) {
    for (int64_t k = 0; k < count; ++k) reinterpret_cast<char*>(out)[k] = at(k);
  } else {
    // Four elements become two words of int16: the even ones, then the odd ones.
    const auto word = [](int low, int high) { return static_cast<int32_t>((low & 0xffff) | high * 65536); };
    int64_t k = 0;
    for (; k + 4 <= count; k += 4) {
      out[k / 2] = word(at(k), at(k + 2));
      out[k / 2 + 1] = word(at(k + 1), at(k + 3));
    }
    for (; k < count; ++k) out[k / 4 * 2 + k % 2] |= k % 4 < 2 ? word(at(k), 0) : word(0, at(k));
  }
  return sum;
}

void widen_nibbles(const uint8_t* __restrict nibbles, int64_t vectors, uint8_t* __restrict out) {
  for (; vectors > 0; --vectors, nibbles += kVectorBytes, out += 2 * kVectorBytes) {
    __builtin_prefetch(nibbles + 4096);
    for (int i = 0; i < kVectorBytes; ++i) {
      out[i] = (nibbles[i] & 15) + kNibbleBase;
      out[kVectorBytes + i] = (nibbles[i] >> 4) + kNibbleBase;
    }
  }
}

struct ExactTile {
  static constexpr int panels(int) { return Shapes::kExactPanels; }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const ExactProduct& product, int panel) {
    const int64_t panel_bytes = product.panel_bytes, lda = product.lda;
    const uint8_t* codes = product.codes + panel * panel_bytes;
    const uint8_t* later = product.later;
    ExactDot::Sum sums[Rows][Panels] = {};
    int32_t* c = product.c + panel * kLanes;
    const int64_t ldc = product.ldc;
    if (product.accumulate) {
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) {
          ExactDot::Sum sum;
          __builtin_memcpy(&sum, c + r * ldc + p * kLanes, sizeof sum);
          sums[r][p] = sum;
        }
      }
    }
    const int32_t* end = product.a + product.depth / 4 * ExactDot::kWords;
    for (const int32_t* a = product.a; a != end; a += ExactDot::kWords, codes += kVectorBytes) {
      __builtin_prefetch(later, 0, 2);
      later += kVectorBytes;
      ExactDot::Weights weights[Panels];
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) weights[p] = ExactDot::weights(codes + p * panel_bytes, false);
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto four = ExactDot::activations(a + r * lda);
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) sums[r][p] = ExactDot::add(sums[r][p], weights[p], four);
      }
    }
    CATLASS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      CATLASS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const ExactDot::Sum sum = sums[r][p];
        __builtin_memcpy(c + r * ldc + p * kLanes, &sum, sizeof sum);
      }
    }
  }
};

void exact_product(const ExactProduct& product) {
  cover<ExactTile, Shapes::kExactRows>(product, product.panels);
}
