// Attention kernels: the cache update, then a schedule.
#include "cpu/kernels/attention_schedules.h"

#include "cpu/block/kv_cache.h"
#include "cpu/isa.h"
#include "cpu/kernels/reference.h"
#include "registry/kernels.h"

namespace catlass {
namespace cpu {
namespace {

using Schedule = void (*)(const AttentionArgs&, const Tiles&, const Executor&);

void attend_by_shape(const AttentionArgs& args, const Tiles& tiles, const Executor& executor) {
  const bool few_tiles =
      args.queries <= 16 && std::ssize(args.sequences) * args.kv_heads < 8 * executor.threads();
  (few_tiles && executor.threads() > 1 ? attend_by_keys : attend_by_queries)(args, tiles, executor);
}

template <Schedule schedule>
class FlashAttention final : public AttentionKernel {
 public:
  explicit FlashAttention(const Options& options) : tiles_(tiles_for(options.isa)) {}

  void run(const AttentionArgs& args, const Executor& executor) const override {
    append_to_cache(args, tiles_, executor);
    if (args.only_appends()) return;
    if (!args.sequences.empty() && args.queries > 0) schedule(args, tiles_, executor);
    write_scores(args);
  }

 private:
  const Tiles& tiles_;
};

}  // namespace
}  // namespace cpu

template <>
const KernelList<AttentionKernel>& kernels() {
  using namespace cpu;
  static const KernelList<AttentionKernel> list = {
      {{"auto", "splitkv for a few queries and flash for more; all three give the same bits"},
       make_kernel<FlashAttention<attend_by_shape>>},
      {{"flash", "each thread takes some queries, and goes through all their keys"},
       make_kernel<FlashAttention<attend_by_queries>>},
      {{"splitkv", "threads take blocks of 128 keys, which are merged afterwards"},
       make_kernel<FlashAttention<attend_by_keys>>},
      {kReference, make_reference_attention},
  };
  return list;
}

}  // namespace catlass
