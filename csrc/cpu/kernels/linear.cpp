// Linear kernels: a way to cut the product into blocks, and a schedule for them.
#include <deque>

#include "cpu/block/linear_blocks.h"
#include "cpu/block/rotated_panels.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "registry/kernels.h"

namespace catlass {
namespace cpu {
namespace {

using Mode = LinearBlocks::Mode;
using ChooseMode = Mode (*)(const LinearArgs&, const Tiles&);
using Schedule = void (*)(const BlockGrid&, const Executor&);

Mode stream(const LinearArgs&, const Tiles&) { return Mode::kStream; }
Mode cache(const LinearArgs&, const Tiles&) { return Mode::kCache; }

Mode by_rows(const LinearArgs& args, const Tiles& tiles) {
  const auto& weight = static_cast<const Panels&>(*args.parts[0]);
  const bool decodes =
      weight.quantized() && (args.compute == Compute::kFp32 || !(weight.integers() || weight.rotated()));
  const int most_streamed = decodes ? tiles.most_decoded_rows : 2 * tiles.int8_rows;
  return args.rows().count() <= most_streamed ? Mode::kStream : Mode::kCache;
}

template <ChooseMode choose_mode, Schedule schedule>
class BlockedLinear final : public LinearKernel {
 public:
  explicit BlockedLinear(const Options& options) : tiles_(tiles_for(options.isa)) {}

  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override {
    return (weight.rotated() ? pack_rotated : pack_panels)(weight, lifetime);
  }

  void run(const LinearArgs& args, const Executor& executor) const override {
    schedule(LinearBlocks(args, choose_mode(args, tiles_), schedule != run_whole_blocks, tiles_, executor),
             executor);
  }

  void run_all(std::span<const LinearArgs> products, const Executor& executor) const override {
    std::deque<LinearBlocks> grids;
    JoinedGrid joined;
    for (const LinearArgs& args : products)
      joined.append(grids.emplace_back(args, choose_mode(args, tiles_), schedule != run_whole_blocks, tiles_,
                                       executor));
    schedule(joined, executor);
  }

 private:
  const Tiles& tiles_;
};

}  // namespace
}  // namespace cpu

template <>
const KernelList<LinearKernel>& kernels() {
  using namespace cpu;
  static const KernelList<LinearKernel> list = with_aliases<LinearKernel>(
      {
          {{"auto", "gemv for a few rows and basic for more; all three give the same bits"},
           make_kernel<BlockedLinear<by_rows, run_whole_blocks>>},
          {{"basic", "each thread computes whole blocks of the output, sized to fit its cache"},
           make_kernel<BlockedLinear<cache, run_whole_blocks>>},
          {{"gemv", "each thread reads its columns of the weight once, for all rows"},
           make_kernel<BlockedLinear<stream, run_whole_blocks>>},
          {{"splitk", "each thread sums a slice of K; the last bits vary with the thread count"},
           make_kernel<BlockedLinear<by_rows, run_split_k>>},
          {kReference, make_reference_linear},
      },
      {{"streamk", "splitk"}});
  return list;
}

}  // namespace catlass
