// Attention kernels: the cache update, then a schedule.
#include "cpu/kernels/attention_schedules.h"

#include "cpu/block/kv_cache.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"

namespace catlass::cpu {
namespace {

using Schedule = void (*)(const AttentionArgs&, const Tiles&, const Executor&);

void attend_by_shape(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const bool few_tiles =
      args.queries <= 16 && std::ssize(args.sequences) * args.kv_heads < 8 * executor.threads();
  (few_tiles && executor.threads() > 1 ? attend_by_keys : attend_by_queries)(args, tiles, executor);
}

template <Schedule schedule>
void attend(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  append_to_cache(args, tiles, executor);
  if (args.only_appends()) return;
  if (!args.sequences.empty() && args.queries > 0) schedule(args, tiles, executor);
  write_scores(args);
}

}  // namespace

KernelList<AttentionKernel> kernels(Of<AttentionKernel>) {
  return {
      {{"auto", "splitkv for a few queries and flash for more; all three give the same bits"},
       kernel_of<attend<attend_by_shape>>},
      {{"flash", "each thread takes some queries, and goes through all their keys"},
       kernel_of<attend<attend_by_queries>>},
      {{"splitkv", "threads take blocks of 128 keys, which are merged afterwards"},
       kernel_of<attend<attend_by_keys>>},
      {kReference, make_reference_attention},
  };
}

}  // namespace catlass::cpu
