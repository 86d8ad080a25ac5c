// The variants of the general product: a tiling and a schedule each.
#include <utility>

#include "cpu/block/chains.h"
#include "cpu/block/integer_blocks.h"
#include "cpu/block/winograd.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "registry/kernels.h"

namespace catlass::cpu {
namespace {

using Copy = Tiling::Copy;

// Elements of operands that may be held in copies at once; a call with more takes its products in waves.
constexpr int64_t kWaveElements = 1 << 21;
// A thinner B of floats would be mostly padding in a strip, and is better served by dot products.
constexpr int64_t kFewestPackedColumns = 4;

void run_by_shape(const BlockGrid& grid, const Executor& executor) {
  const bool long_k = grid.steps >= 64;
  (grid.blocks < executor.threads() && long_k ? run_split_k : run_whole_blocks)(grid, executor);
}

class BlockedProduct final : public ProductKernel {
 public:
  // With `by_shape`, a call may choose dot products, a fused chain or Winograd's method.
  BlockedProduct(const Options& options, Tiling tiling, Schedule schedule, bool by_shape)
      : tiles_(tiles_for(options.isa)), tiling_(tiling), schedule_(schedule), by_shape_(by_shape) {}

  WeightPtr pack(const Operand& b) const override {
    if (tiling_.dots || (b.lines < kFewestPackedColumns && !b.is_integer())) return nullptr;
    return std::make_shared<Strips>(b, tiles_, Lifetime::kConstant);
  }

  void run(const ProductArgs& args, const Executor& executor) const override {
    for_each_wave(args, [&](std::span<const Product> wave, const Tiling& tiling) {
      if (wave[0].term.b->is_integer())
        return schedule_(IntegerBlocks(args, wave, tiling, tiles_, executor), executor);
      schedule_(FloatBlocks(args, wave, tiling, tiles_, executor), executor);
    });
  }

  bool run_chain(const ProductArgs& args, const Chain& chain, const Executor& executor) const override {
    const auto* gated = std::get_if<GatedQuantize>(&chain);
    // Routing shares only strips among the threads.
    const bool suits = gated
                           ? gated->width % kStrip == 0
                           : ceil_div(std::get<Routed>(chain).routing.width(), kStrip) >= executor.threads();
    if (!by_shape_ || !suits) return false;
    for_each_wave(args, [&](std::span<const Product> wave, const Tiling& tiling) {
      const FloatBlocks grid(args, wave, tiling, tiles_, executor);
      std::visit([&](const auto& kind) { cpu::run_chain(grid, kind, tiles_, executor); }, chain);
    });
    return true;
  }

  bool convolve(const ConvArgs& args, const Executor& executor) const override {
    return by_shape_ && convolve_by_winograd(args, BlockedProduct(tiles_), tiles_, executor);
  }

 private:
  explicit BlockedProduct(const Tiles& tiles)
      : tiles_(tiles), schedule_(run_whole_blocks), by_shape_(false) {}

  template <class Use>
  void for_each_wave(const ProductArgs& args, Use use) const {
    for (std::span rest(args.products); !rest.empty();) {
      size_t count = 0;
      for (int64_t held = 0; count < rest.size() && held < kWaveElements; ++count)
        held += (rest[count].m() + (tiling_.copy == Copy::kAlways ? rest[count].n() : 0)) * rest[count].k();
      const std::span wave = rest.first(count);
      rest = rest.subspan(count);
      Tiling tiling = tiling_;
      if (by_shape_) {
        tiling.dots = std::ranges::all_of(
            wave, [](const Product& p) { return p.m() <= 2 || p.n() < kFewestPackedColumns; });
      }
      use(wave, tiling);
    }
  }

  const Tiles& tiles_;
  Tiling tiling_;
  Schedule schedule_;
  bool by_shape_;
};

template <Tiling tiling, Schedule schedule = run_whole_blocks, bool by_shape = false>
std::unique_ptr<ProductKernel> variant(const Options& options) {
  return std::make_unique<BlockedProduct>(options, tiling, schedule, by_shape);
}

constexpr auto kAuto = variant<Tiling{.copy = Copy::kWhenItPays}, run_by_shape, true>;

template <auto create, bool four_passes>
class Complex final : public ComplexKernel {
 public:
  explicit Complex(const Options& options) : real_(create(options)) {}

  WeightPtr pack(const Operand& b) const override { return real_->pack(b); }

  void run(const ProductArgs& args, const Executor& executor) const override {
    if (!four_passes) return real_->run(args, executor);
    ProductArgs first = args;
    ProductArgs second = args;
    second.c_type = args.y_type;
    for (Product& product : first.products) product.second = {};
    for (Product& product : second.products) {
      product.term = std::exchange(product.second, {});
      product.c = product.y;
    }
    real_->run(first, executor);
    real_->run(second, executor);
  }

 private:
  std::unique_ptr<ProductKernel> real_;
};

}  // namespace

KernelList<ProductKernel> kernels(Of<ProductKernel>) {
  return with_aliases<ProductKernel>(
      {
          {{"auto",
            "gemv for a vector times a B that is not constant, splitk for a small output and a long K, else "
            "basic"},
           kAuto},
          {{"basic", "each thread computes whole blocks of the output"}, variant<Tiling{}>},
          {{"padding", "copies both operands into aligned buffers first"},
           variant<Tiling{.copy = Copy::kAlways}>},
          {{"splitk", "each thread sums a slice of K"}, variant<Tiling{}, run_split_k>},
          {{"single_core_splitk", "a thread keeps a slice of A in its cache for 256 columns"},
           variant<Tiling{.strips = 4}>},
          {{"full_load_a", "takes so few rows that they stay in the cache while B streams past"},
           variant<Tiling{.resident_rows = true}>},
          {{"gemv", "reads B as it is stored, without packing it"}, variant<Tiling{.dots = true}>},
          {kReference, make_reference_product},
      },
      {{"dynamic", "auto"},
       {"optimized", "auto"},
       {"preload", "basic"},
       {"gemv_tile", "basic"},
       {"small", "basic"},
       {"staged_store", "basic"},
       {"fused_epilogue", "basic"},
       {"padding_splitk", "splitk"},
       {"tail_splitk", "splitk"},
       {"streamk", "splitk"},
       {"aswt", "full_load_a"}});
}

KernelList<ComplexKernel> kernels(Of<ComplexKernel>) {
  return {
      {{"auto", "", "fused"}, make_kernel<Complex<kAuto, false>>},
      {{"fused", "each block of an output sums both its real products"}, make_kernel<Complex<kAuto, false>>},
      {{"four_pass", "four real products, of which the later two add to the output"},
       make_kernel<Complex<kAuto, true>>},
      {kReference, make_kernel<Complex<make_reference_product, false>>},
  };
}

}  // namespace catlass::cpu
