// AMX's eight matrix registers. GCC's intrinsics do not tell the optimizer what memory they touch.
#pragma once

#include "cpu/tile/tiles.h"

namespace catlass::cpu {
namespace {

struct alignas(64) RegisterShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};

  void set(int index, int64_t height, int width) {
    rows[index] = static_cast<uint8_t>(height);
    bytes[index] = static_cast<uint16_t>(height ? width : 0);
  }
  void read() { asm volatile("sttilecfg %0" : "=m"(*this)); }
  void apply() const { asm volatile("ldtilecfg %0" : : "m"(*this)); }
};

// Other libraries on the same thread set their shapes once, and count on finding them again.
class BorrowedRegisters {
 public:
  BorrowedRegisters() { theirs_.read(); }
  ~BorrowedRegisters() { theirs_.apply(); }

 private:
  RegisterShapes theirs_;
};

// AddressSanitizer does not see into assembly, so it is shown both ends of each row.
CATLASS_INLINE void show_rows([[maybe_unused]] int index, [[maybe_unused]] const void* data,
                              [[maybe_unused]] int64_t stride) {
#ifdef __SANITIZE_ADDRESS__
  RegisterShapes shapes;
  shapes.read();
  const volatile char* row = static_cast<const char*>(data);
  for (int i = 0; i < shapes.rows[index]; ++i)
    (void)(row[i * stride] + row[i * stride + shapes.bytes[index] - 1]);
#endif
}

template <int To>
CATLASS_INLINE void zero_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(To));
}

// With `Passing`, the rows do not push others out of the L1 cache.
template <int To, bool Passing = false>
CATLASS_INLINE void load_matrix(const void* from, int64_t stride) {
  show_rows(To, from, stride);
  if constexpr (Passing) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  } else {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  }
}

template <int From>
CATLASS_INLINE void store_matrix(void* to, int64_t stride) {
  show_rows(From, to, stride);
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(From) : "memory");
}

enum class Factors { kInt8ByUint8, kBfloat16 };

template <Factors factors, int Sum, int A, int B>
CATLASS_INLINE void add_product() {
  if constexpr (factors == Factors::kInt8ByUint8) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  }
}

}  // namespace
}  // namespace catlass::cpu
