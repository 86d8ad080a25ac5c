// Attention kernels, one for each schedule.
#include "cpu/kernels/attention_schedules.h"

#include "cpu/block/kv_cache.h"
#include "cpu/block/rounded_cache.h"
#include "cpu/kernels/function_kernel.h"
#include "cpu/kernels/reference.h"

namespace catlass::cpu {
namespace {

using Schedule = void (*)(const AttentionArgs&, const Tiles&, const Executor&);

void attend_by_shape(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const int64_t sequences = std::ssize(args.sequences);
  const bool few_tiles =
      sequences == 1 || (executor.threads() > 1 && sequences * args.kv_heads < 8 * executor.threads());
  (args.queries <= kSplitTokens && few_tiles ? attend_by_keys : attend_by_queries)(args, tiles, executor);
}

template <Schedule schedule>
void attend(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  if (args.only_appends() || args.sequences.empty() || args.queries == 0) {
    append_to_cache(args, tiles, executor);
    return;
  }
  if (RoundedCache::pays(args)) {
    const RoundedCache cache(args, tiles, executor);
    for (const AttentionArgs& part : cache.parts) schedule(part, tiles, executor);
    return;
  }
  schedule(args, tiles, executor);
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
