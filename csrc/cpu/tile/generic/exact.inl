// Exact integer products over the whole of K.

template <int Words>
uint32_t pack_exact(const uint8_t* __restrict a, uint8_t flip, int64_t count, int64_t padded, int32_t* out) {
  const auto at = [&](int64_t k) { return static_cast<int8_t>(a[k] ^ flip); };
  __builtin_memset(out, 0, padded * Words);
  uint32_t sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += at(k);
  if constexpr (Words == 1) {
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
      out[i] = nibbles[i] & 15;
      out[kVectorBytes + i] = nibbles[i] >> 4;
    }
  }
}

template <class D>
struct ExactTile {
  static constexpr int panels(int) { return Shapes::kExactPanels; }

  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const ExactProduct& product, int panel) {
    const int64_t panel_bytes = product.panel_bytes;
    const int64_t lda = product.lda;
    const int64_t ldc = product.ldc;
    const uint8_t* codes = product.codes + panel * panel_bytes;
    const uint8_t* prefetch = product.prefetch;
    int32_t* c = product.c + panel * kLanes;
    const bool overwrites = !product.accumulate && D::kSteps == 0 && product.depth > 0;
    for (int r = 0; !product.accumulate && !overwrites && r < Rows; ++r)
      __builtin_memset(c + r * ldc, 0, Panels * kVectorBytes);
    const int32_t* a = product.a;
    for (int64_t left = product.depth / 4, steps; left > 0; left -= steps) {
      steps = D::kSteps ? smaller(left, D::kSteps) : left;
      typename D::Sum sums[Rows][Panels] = {};
      for (const int32_t* end = a + steps * D::kWords; a != end; a += D::kWords, codes += kVectorBytes) {
        __builtin_prefetch(prefetch, 0, 2);
        prefetch += kVectorBytes;
        typename D::Weights weights[Panels];
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) weights[p] = D::weights(codes + p * panel_bytes, false);
        CATLASS_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const auto four = D::activations(a + r * lda);
          CATLASS_UNROLL
          for (int p = 0; p < Panels; ++p) sums[r][p] = D::add(sums[r][p], weights[p], four);
        }
      }
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        CATLASS_UNROLL
        for (int p = 0; p < Panels; ++p) {
          int32_t* to = c + r * ldc + p * kLanes;
          if (overwrites) {
            // These compile to one store. A memcpy would keep a sum of two registers in memory throughout.
            __builtin_memset(to, 0, kVectorBytes);
            D::add_to(to, sums[r][p]);
          } else {
            D::add_to(to, sums[r][p]);
          }
        }
      }
    }
  }
};

template <class D>
void exact_product(const ExactProduct& product) {
  cover<ExactTile<D>, Shapes::kExactRows>(product, product.panels);
}

template <class D>
constexpr ExactTiles exact_tiles() {
  return {Shapes::kExactRows, D::kWords, pack_exact<D::kWords>, exact_product<D>};
}

// The integer steps are plain code, which the compiler vectorizes for each instruction set.
void scale_integers(const IntegerSums& given) {
  const IntegerSums row = given;
  const uint32_t excess = row.row_sum * row.code_offset;
  if (!row.b_scale) {
    for (int64_t j = 0; j < row.columns; ++j) static_cast<uint32_t*>(row.out)[j] = row.sums[j] - excess;
    return;
  }
  float* out = static_cast<float*>(row.out);
  for (int64_t j = 0; j < row.columns; j += kLanes) {
    alignas(64) float floats[kLanes];
    for (int i = 0; i < kLanes; ++i)
      floats[i] = static_cast<float>(static_cast<int32_t>(row.sums[j + i] - excess));
    const Vec scaled = load(floats) * load(row.b_scale + j) * splat(row.a_scale);
    // Zeroing first avoids a choice between two sums, which GCC 12 for AVX-512 turns into a mask of one lane.
    if (!row.accumulate) store(out + j, splat(0));
    store(out + j, load(out + j) + scaled);
  }
}
