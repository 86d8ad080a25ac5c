// QuantMatmul's and AttentionPost's products. An operand that the copy engine cannot read is rewritten first.
#include "cuda/block/gemm.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime/allocator.h"
#include "cuda/tile/elements.cuh"

namespace catlass::cuda {
namespace {

constexpr int kSquare = 32;
constexpr int kSquareRows = 8;

struct Rewritten final : PackedOperand {
  std::shared_ptr<void> memory;
  Lines lines = {};
};

struct Rewriting {
  StoredMatrix from;
  void* to;
  int64_t pitch;  // in elements
  int lines, k;
};

// Through shared memory, so that a transposed operand is read and written along its rows.
template <class Element>
__global__ void rewrite_square(Rewriting p) {
  __shared__ Element square[kSquare][kSquare + 4 / sizeof(Element)];
  take_over();
  const int across = (p.k + kSquare - 1) / kSquare, lane = threadIdx.x % kSquare;
  const int first_line = blockIdx.x / across * kSquare, first_k = blockIdx.x % across * kSquare;
  const Element* stored = static_cast<const Element*>(p.from.data);
  for (int i = threadIdx.x / kSquare; i < kSquare; i += kSquareRows) {
    const int line = p.from.k_first ? lane : i, depth = p.from.k_first ? i : lane;
    if (first_line + line >= p.lines || first_k + depth >= p.k) continue;
    const int64_t place = p.from.k_first ? p.from.place(first_k + depth, first_line + line)
                                         : p.from.place(first_line + line, first_k + depth);
    square[line][depth] =
        p.from.type == DType::kInt4 ? ((stored[place / 2] >> place % 2 * 4 & 15) ^ 8) - 8 : stored[place];
  }
  __syncthreads();
  for (int i = threadIdx.x / kSquare; i < kSquare; i += kSquareRows) {
    if (first_line + i < p.lines && first_k + lane < p.k)
      static_cast<Element*>(p.to)[(first_line + i) * p.pitch + first_k + lane] = square[i][lane];
  }
}

DType multiplied_type(const Operand& operand) {
  return operand.type == DType::kInt4 ? DType::kInt8 : operand.type;
}

std::shared_ptr<Rewritten> rewrite(const Turn& turn, const Operand& operand) {
  const int64_t element = size_of(multiplied_type(operand)), pitch = round_up(operand.k * element, 16);
  const auto made = std::make_shared<Rewritten>();
  made->bytes = checked_product(operand.lines, pitch);
  made->memory = scratch(made->bytes);
  made->lines = {made->memory.get(), operand.lines, pitch};
  turn.launch(element == 1 ? rewrite_square<uint8_t> : rewrite_square<uint16_t>,
              ceil_div(operand.lines, kSquare) * ceil_div(operand.k, kSquare), kSquare * kSquareRows, 0,
              Rewriting{operand, made->memory.get(), pitch / element, static_cast<int>(operand.lines),
                        static_cast<int>(operand.k)});
  return made;
}

struct Products final : ProductKernel {
  std::shared_ptr<const PackedOperand> pack(const Operand& b) const override { return rewrite(Turn(), b); }

  void run(const ProductArgs& args, const Executor&) const override {
    if (args.products.empty()) return;
    const Turn turn;
    const DType type = multiplied_type(args.products[0].term.a);
    const int64_t element = size_of(type);
    std::vector<std::shared_ptr<Rewritten>> kept;
    const auto lines_of = [&](const Operand& operand) -> Lines {
      if (operand.packed) return static_cast<const Rewritten&>(*operand.packed).lines;
      const Lines stored = {advance(operand.data, type, operand.place(0, 0)), operand.lines,
                            operand.row_stride * element};
      if (operand.type == type && !operand.k_first && !operand.run &&
          aligned_to(16, stored.data, stored.pitch))
        return stored;
      return kept.emplace_back(rewrite(turn, operand))->lines;
    };
    std::vector<Gemm> gemms;
    for (const Product& own : args.products) {
      gemms.push_back({lines_of(own.term.a), lines_of(*own.term.b), own.k() * element, own.a_scale,
                       own.b_scale, own.bias, own.y, own.ldy});
    }
    run_gemms(turn, gemms, type, args.y_type);
  }
};

}  // namespace

std::unique_ptr<ProductKernel> make_product() { return std::make_unique<Products>(); }

}  // namespace catlass::cuda
