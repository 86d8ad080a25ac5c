// 2:4 sparse weights, which stay compressed. SparseRun has the layout. It uses the registers of rotated.inl.

void expand_sparse(const SparseRun& given, uint8_t* out, int64_t panel_bytes) {
  const SparseRun run = given;
  for (int panel = 0; panel < run.panels; ++panel) {
    const uint8_t* block = run.blocks + panel * run.panel_bytes;
    uint8_t* to = out + panel * panel_bytes;
    for (int64_t k = 0; k < run.depth; k += kSparseBlock, block += kSparseBlockBytes) {
      CATLASS_UNROLL
      for (int field = 0; field < 4; ++field, to += 2 * kVectorBytes) {
        __builtin_prefetch(block + field * kSparseBlockBytes / 4 + kPageBytes);
        CATLASS_UNROLL
        for (int byte = 0; byte < kVectorBytes; byte += Register::kBytes) {
          const RegisterWords values = load_register(block + (1 + field) * kVectorBytes + byte);
          const RegisterWords shifts = (load_register(block + byte) >> 2 * field & 0x03030303) << 3;
          const auto placed = [&](int i) { return (values >> 8 * i & 255) << (shifts >> 8 * i & 31); };
          store_register(to + byte, (placed(0) | placed(1)) ^ 0x80808080u);
          store_register(to + kVectorBytes + byte, (placed(2) | placed(3)) ^ 0x80808080u);
        }
      }
    }
  }
}

void expand_sparse_halves(const uint8_t* pairs, int64_t depth, float* out) {
  for (int64_t k = 0; k < depth; k += 8, pairs += kSparseHalvesBytes) {
    __builtin_prefetch(pairs + kPageBytes);
    const uint16_t* values = reinterpret_cast<const uint16_t*>(pairs + kStrip);
    for (int half = 0; half < 2; ++half, values += 2 * kStrip, out += 4 * kStrip) {
      alignas(64) float wide[2 * kStrip];
      for (int j = 0; j < 2 * kStrip; j += kLanes) store(wide + j, load_fp16(values + j));
      for (int place = 0; place < 4; ++place) {
        for (int j = 0; j < kStrip; ++j) {
          const int places = pairs[j] >> 4 * half;
          const float first = wide[j], second = wide[kStrip + j];
          out[place * kStrip + j] = (places & 3) == place        ? first
                                    : (places >> 2 & 3) == place ? second
                                                                 : 0.0f;
        }
      }
    }
  }
}

using RegisterLongs = uint64_t __attribute__((vector_size(Register::kBytes)));

// Each value meets the activation that a byte shuffle picks for it, so no zero is multiplied. Here the
// activations are the unsigned side: each counts 128 too much, which `raised` adds up.
template <class R>
struct SparseTile {
  static constexpr int panels(int) { return 1; }

  template <int Rows, int>
  [[gnu::noinline]] static void run(const SparseProduct& given, int panel) {
    const SparseProduct job = given;
    for (int byte = 0; byte < kVectorBytes; byte += R::kBytes) {
      const uint8_t* block = job.b.blocks + panel * job.b.panel_bytes + byte;
      RegisterWords sums[Rows][2] = {}, raised[2] = {};
      for (int64_t k = 0; k < job.b.depth; k += kSparseBlock, block += kSparseBlockBytes) {
        const RegisterWords places = load_register(block);
        __builtin_prefetch(block + kPageBytes * 3 / 2);
        CATLASS_UNROLL
        for (int field = 0; field < 4; ++field) {
          __builtin_prefetch(block + (1 + field) * kVectorBytes + kPageBytes * 3 / 2);
          const RegisterWords values = load_register(block + (1 + field) * kVectorBytes);
          const RegisterWords picks = (places >> 2 * field & 0x03030303) | 0x04040000;
          raised[field % 2] = R::add(raised[field % 2], RegisterWords{} + 0x80808080u, values);
          CATLASS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const auto eight =
                RegisterWords(RegisterLongs{} + load_register<uint64_t>(job.a + r * job.lda + k + 8 * field));
            sums[r][field % 2] = R::add(sums[r][field % 2], R::pick(eight, picks) ^ 0x80808080u, values);
          }
        }
      }
      CATLASS_UNROLL
      for (int r = 0; r < Rows; ++r) {
        int32_t* c = job.c + r * kStrip + panel * kLanes + byte / 4;
        store_register(c, load_register(c) + sums[r][0] + sums[r][1] - raised[0] - raised[1]);
      }
    }
  }
};

template <class R = Register>
constexpr auto sparse_product_if_any() -> void (*)(const SparseProduct&) {
  if constexpr (requires { &R::pick; })
    return [](const SparseProduct& job) { cover<SparseTile<R>, kMostSparseRows>(job, job.b.panels); };
  return nullptr;
}
