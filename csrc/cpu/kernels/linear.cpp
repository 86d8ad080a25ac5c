// Linear kernels: a way to cut the product into blocks, and a schedule for them.
#include <deque>

#include "cpu/block/linear_blocks.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "registry/kernels.h"

namespace catlass::cpu {
namespace {

using ChooseStreaming = bool (*)(const LinearArgs&, const Tiles&);

bool always(const LinearArgs&, const Tiles&) { return true; }
bool never(const LinearArgs&, const Tiles&) { return false; }

bool for_few_rows(const LinearArgs& args, const Tiles& tiles) {
  const auto& weight = static_cast<const Panels&>(*args.parts[0]);
  const bool decodes = weight.quantized() && !rounds_activations(args.compute, weight.codes);
  if (decodes) return args.rows().count() <= tiles.most_decoded_rows;
  const bool folds =
      weight.rotated() && weight.format.bits < 8 && tiles.folded.product && !tiles.has_matrix_unit();
  return args.rows().count() <= (folds ? kMinBlockRows : 2 * tiles.int8_rows);
}

template <ChooseStreaming streams, Schedule schedule>
class BlockedLinear final : public LinearKernel {
 public:
  explicit BlockedLinear(const Options& options) : tiles_(tiles_for(options.isa)) {}

  WeightPtr pack(const WeightView& weight, Lifetime lifetime) const override {
    return std::make_shared<Panels>(weight, lifetime);
  }

  void run(const LinearArgs& args, const Executor& executor) const override {
    schedule(LinearBlocks(plan(args, executor)), executor);
  }

  void run_all(std::span<const LinearArgs> products, const Executor& executor) const override {
    std::deque<LinearBlocks> grids;
    JoinedGrid joined;
    for (const LinearArgs& args : products) joined.append(grids.emplace_back(plan(args, executor)));
    schedule(joined, executor);
  }

 private:
  LinearRun plan(const LinearArgs& args, const Executor& executor) const {
    return {args, streams(args, tiles_), schedule == run_split_k, tiles_, executor};
  }

  const Tiles& tiles_;
};

}  // namespace

KernelList<LinearKernel> kernels(Of<LinearKernel>) {
  return with_aliases<LinearKernel>(
      {
          {{"auto", "gemv for a few rows and basic for more; all three give the same bits"},
           make_kernel<BlockedLinear<for_few_rows, run_whole_blocks>>},
          {{"basic", "each thread computes whole blocks of the output, sized to fit its cache"},
           make_kernel<BlockedLinear<never, run_whole_blocks>>},
          {{"gemv", "each thread reads its columns of the weight once, for all rows"},
           make_kernel<BlockedLinear<always, run_whole_blocks>>},
          {{"splitk", "each thread sums a slice of K; the last bits vary with the thread count"},
           make_kernel<BlockedLinear<for_few_rows, run_split_k>>},
          {kReference, make_reference_linear},
      },
      {{"streamk", "splitk"}});
}

}  // namespace catlass::cpu
