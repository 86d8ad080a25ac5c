// Threads share the heads of the sequences.
#include "cpu/block/state_block.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "cpu/schedule/parallel.h"
#include "registry/kernels.h"

namespace catlass {
namespace cpu {
namespace {

// Multiplications and additions that are worth a lane.
constexpr double kWorkForLane = 1 << 16;

class LinearAttention final : public LinearAttentionKernel {
 public:
  explicit LinearAttention(const Options& options) : tiles_(tiles_for(options.isa)) {}

  void run(const LinearAttentionArgs& args, const Executor& executor) const override {
    const int64_t items = args.tokens.sequences() * args.heads;
    const int lanes = static_cast<int>(std::min<int64_t>(
        lanes_for(executor, static_cast<double>(args.cost().operations), kWorkForLane), items));
    std::vector<StateBlock> workers;
    workers.reserve(lanes);
    for (int lane = 0; lane < lanes; ++lane) workers.emplace_back(args, tiles_);
    for_each_item(executor, lanes, items,
                  [&](int lane, int64_t item) { workers[lane].run(item / args.heads, item % args.heads); });
    args.tokens.clear_padding(args.y, args.heads * args.value_size);
  }

 private:
  const Tiles& tiles_;
};

}  // namespace
}  // namespace cpu

template <>
const KernelList<LinearAttentionKernel>& kernels() {
  static const KernelList<LinearAttentionKernel> list = {
      {{"recurrent", "token by token, with the state in the L1 cache; prefill and decode give the same bits"},
       make_kernel<cpu::LinearAttention>},
      {kReference, make_reference_linear_attention}};
  return list;
}

}  // namespace catlass
