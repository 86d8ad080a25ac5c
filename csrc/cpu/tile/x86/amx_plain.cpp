// Products without scales, on AMX: of integers, and of bf16 pairs.
#include "cpu/tile/tiles.h"
#include "cpu/tile/x86/amx_registers.h"

namespace catlass::cpu {
namespace {

// A step takes 64 bytes of each row of A.
constexpr int kRowBytes = 64;

// All strides count bytes.
struct Operands {
  const char* a;
  int64_t lda;
  const char* b;
  int64_t panel_stride, ldb;
  char* c;
  int64_t ldc;
  int64_t steps;
  bool accumulate;
  int64_t prefetch;  // from b to what is worth prefetching, or 0
};

// Registers 0 to 3 hold a square of sums, 4 and 5 its rows of A, and 6 and 7 its panels.
void shape_square(int64_t rows) {
  const int64_t heights[] = {rows < kMatrixRows ? rows : kMatrixRows,
                             rows < kMatrixRows ? 0 : rows - kMatrixRows};
  RegisterShapes shapes;
  for (int half = 0; half < 2; ++half) {
    shapes.set(2 * half, heights[half], kRowBytes);
    shapes.set(2 * half + 1, heights[half], kRowBytes);
    shapes.set(4 + half, heights[half], kRowBytes);
    shapes.set(6 + half, kMatrixRows, kRowBytes);
  }
  shapes.apply();
}

template <int Index>
CATLASS_INLINE char* sums_of(const Operands& x) {
  return x.c + Index / 2 * kMatrixRows * x.ldc + Index % 2 * kRowBytes;
}

// Prefetches rows [first, last) of each step's next panels.
template <Factors factors, bool Tall, bool Wide>
void multiply_square(const Operands x, int64_t first, int64_t last) {
  const auto for_each_sum = [](auto use) {
    use.template operator()<0>();
    if constexpr (Wide) use.template operator()<1>();
    if constexpr (Tall) use.template operator()<2>();
    if constexpr (Tall && Wide) use.template operator()<3>();
  };
  for_each_sum([&]<int I> { x.accumulate ? load_matrix<I>(sums_of<I>(x), x.ldc) : zero_matrix<I>(); });
  const char* b = x.b;
  for (const char *a = x.a, *end = a + x.steps * kRowBytes; a != end;
       a += kRowBytes, b += kMatrixRows * x.ldb) {
    load_matrix<6>(b, x.ldb);
    load_matrix<4, true>(a, x.lda);
    if constexpr (Wide) load_matrix<7>(b + x.panel_stride, x.ldb);
    if constexpr (Tall) load_matrix<5, true>(a + kMatrixRows * x.lda, x.lda);
    for_each_sum([]<int I> { add_product<factors, I, 4 + I / 2, 6 + I % 2>(); });
    for (int64_t row = first; row < last; ++row) {
      __builtin_prefetch(b + x.prefetch + row * x.ldb, 0, 2);
      if constexpr (Wide) __builtin_prefetch(b + x.prefetch + row * x.ldb + x.panel_stride, 0, 2);
    }
  }
  for_each_sum([&]<int I> { store_matrix<I>(sums_of<I>(x), x.ldc); });
}

// `count` squares of one height, one below another. They share the prefetching.
template <Factors factors, bool Tall>
void multiply_squares(const Operands& all, int64_t count, int panels) {
  // Two panels of 16 steps stay in the L1 cache while the rows go by, unless their rows lie apart.
  const int64_t slab = all.ldb == kRowBytes ? 16 : all.steps;
  const int64_t share = all.prefetch ? (kMatrixRows + count - 1) / count : 0;
  for (int64_t step = 0; step < all.steps; step += slab) {
    for (int panel = 0; panel < panels; panel += 2) {
      Operands x = all;
      x.a += step * kRowBytes;
      x.b += panel * x.panel_stride + step * kMatrixRows * x.ldb;
      x.c += panel * kRowBytes;
      x.steps = all.steps - step < slab ? all.steps - step : slab;
      x.accumulate |= step > 0;
      for (int64_t i = 0; i < count; ++i, x.a += 2 * kMatrixRows * x.lda, x.c += 2 * kMatrixRows * x.ldc) {
        const int64_t first = i * share, last = first + share < kMatrixRows ? first + share : kMatrixRows;
        panel + 1 < panels ? multiply_square<factors, Tall, true>(x, first, last)
                           : multiply_square<factors, Tall, false>(x, first, last);
      }
    }
  }
}

template <Factors factors>
void multiply(Operands x, int64_t rows, int panels) {
  const BorrowedRegisters borrowed;
  const int64_t whole = rows / (2 * kMatrixRows), rest = rows % (2 * kMatrixRows);
  if (whole) {
    shape_square(2 * kMatrixRows);
    multiply_squares<factors, true>(x, whole, panels);
    x.a += (rows - rest) * x.lda;
    x.c += (rows - rest) * x.ldc;
    x.prefetch = 0;
  }
  if (!rest) return;
  shape_square(rest);
  rest > kMatrixRows ? multiply_squares<factors, true>(x, 1, panels)
                     : multiply_squares<factors, false>(x, 1, panels);
}

}  // namespace

void amx_exact_product(const ExactProduct& product) {
  multiply<Factors::kInt8ByUint8>(
      {reinterpret_cast<const char*>(product.a), 4 * product.lda,
       reinterpret_cast<const char*>(product.codes), product.panel_bytes, kRowBytes,
       reinterpret_cast<char*>(product.c), 4 * product.ldc, product.depth / kRowBytes, product.accumulate,
       product.prefetch - product.codes},
      product.rows, product.panels);
}

void amx_pair_product(const PairProduct& product) {
  multiply<Factors::kBfloat16>(
      {reinterpret_cast<const char*>(product.a), 4 * product.lda, reinterpret_cast<const char*>(product.b),
       kRowBytes, 4 * kStrip, reinterpret_cast<char*>(product.c), 4 * kStrip, (product.pairs + 15) / 16, true,
       0},
      product.rows, kStripPanels);
}

int64_t amx_probe_int8(int64_t rounds, float*) {
  const BorrowedRegisters borrowed;
  shape_square(2 * kMatrixRows);
  for (int64_t round = 0; round < rounds; round += 2) {
    add_product<Factors::kInt8ByUint8, 0, 4, 6>();
    add_product<Factors::kInt8ByUint8, 3, 5, 7>();
  }
  return rounds * kMatrixRows * kLanes * kRowBytes * 2;
}

}  // namespace catlass::cpu
