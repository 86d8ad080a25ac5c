// Threads share the heads of the sequences.
#include "cpu/block/state_block.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"
#include "cpu/kernels/saved_guesses.h"
#include "cpu/schedule/parallel.h"

namespace catlass::cpu {
namespace {

// Multiplications and additions that are worth a lane.
constexpr double kWorkForLane = 1 << 16;

void linear_attention(const LinearAttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t items = args.tokens.sequences() * args.heads;
  const int lanes = static_cast<int>(std::min<int64_t>(
      lanes_for(executor, static_cast<double>(args.cost().operations), kWorkForLane), items));
  std::vector<StateBlock> workers;
  workers.reserve(lanes);
  for (int lane = 0; lane < lanes; ++lane) workers.emplace_back(args, tiles);
  for_each_item(executor, lanes, items,
                [&](int lane, int64_t item) { workers[lane].run(item / args.heads, item % args.heads); });
  save_guesses(args.guesses, executor);
  args.tokens.clear_padding(args.y, args.heads * args.value_size);
}

}  // namespace

KernelList<LinearAttentionKernel> kernels(Of<LinearAttentionKernel>) {
  return {
      {{"recurrent", "token by token, with the state in the L1 cache; prefill and decode give the same bits"},
       kernel_of<linear_attention>},
      {kReference, kernel_of<reference_linear_attention>}};
}

}  // namespace catlass::cpu
