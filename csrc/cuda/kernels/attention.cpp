// Turns attention's arguments into the tables that the GPU's kernels read.
#include "cuda/schedule/attention.h"

#include "cuda/block/move.h"
#include "cuda/kernels/kernels.h"
#include "cuda/runtime/allocator.h"

namespace catlass::cuda {
namespace {

// Their tables take the host so long that the GPU should not wait for a whole segment.
constexpr int64_t kManyTokens = 1024;

struct Tables {
  explicit Tables(const AttentionArgs& args) {
    for (const Sequence& sequence : args.sequences) {
      const int first_token = small(std::ssize(tokens), "tokens"),
                count = small(std::ssize(sequence.visible), "tokens");
      int64_t keys = 0;
      for (int token = 0; token < count; ++token) {
        const Range seen = sequence.visible[token];
        keys = std::max(keys, seen.end);
        tokens.push_back({int(seen.begin), small(seen.end, "keys"), int(sequences.size()),
                          args.append ? small(sequence.new_slot(token), "slots") : 0});
      }
      const int page_tokens = sequence.pages ? small(sequence.page_tokens, "slots") : !sequence.slots.empty();
      small(sequence.first_slot + keys, "slots");
      sequences.push_back({{},
                           first_token,
                           count,
                           int(sequence.first_slot),
                           small(std::ssize(pages), "pages"),
                           page_tokens,
                           0});
      for (const int64_t slot : sequence.slots) pages.push_back(small(slot, "slots"));
      for (int64_t entry = 0; sequence.pages && entry * page_tokens < keys; ++entry) {
        small((sequence.pages[entry] + int64_t{1}) * page_tokens, "slots");
        pages.push_back(sequence.pages[entry]);
      }
    }
  }

  void add_store(int index, const Heads& view, int64_t size, DType multiplied) {
    const int64_t element = size_of(view.dtype);
    Store& store = attending.stores[index];
    store = {view.head_stride * element,
             view.token_stride * element,
             view.run_stride * element,
             view.page_stride * element,
             int(view.page_tokens),
             int(size),
             view.dtype,
             view.dtype == multiplied};
    store.is_direct &=
        aligned_to(16, store.head_stride, store.token_stride, store.page_stride, size * element);
    for (size_t own = 0; own < sequences.size(); ++own) {
      sequences[own].starts[index] = static_cast<char*>(view.at(own, 0, 0));
      store.is_direct &= aligned_to(16, sequences[own].starts[index]);
    }
  }

  Attending attending = {};
  std::vector<SequenceInfo> sequences;
  std::vector<TokenInfo> tokens;
  std::vector<int> pages;
};

void carry_over(const Turn& turn, const AttentionArgs& args, const Heads& past, const Heads& present) {
  if (past.data == present.data) return;
  const int64_t slot_bytes = present.token_stride * size_of(present.dtype);
  move_rows(turn, {present.data, past.data, std::ssize(args.sequences) * args.kv_heads,
                   args.append->slots * slot_bytes, args.append->past_slots * slot_bytes});
}

class Attention final : public AttentionKernel {
 public:
  explicit Attention(bool splits) : splits_(splits) {}

  void run(const AttentionArgs& args, const Executor&) const override {
    const Turn turn;
    const bool attends = !args.only_appends();
    const Work work = attends ? plan_attention(args, splits_ ? turn->multiprocessors : 0) : Work();
    const DType type = args.k.dtype == DType::kBfloat16 ? DType::kBfloat16 : DType::kFloat16;
    Tables tables(args);
    const int64_t front = args.head_size - args.tail_size, width = args.q_heads * args.head_size;
    // Where keys are appended, the same kernel turns the queries and narrows them.
    const auto queries = scratch(args.append && attends ? std::ssize(tables.tokens) * width * 2 : 0);
    std::vector<int64_t> starts;
    for (const SequenceInfo& sequence : tables.sequences) starts.push_back(sequence.first_token * width);
    tables.add_store(kQ,
                     queries ? Heads{queries.get(), type, 0, args.head_size, width, starts.data()} : args.q,
                     front, type);
    tables.add_store(kQTail, args.q_tail, args.tail_size, type);
    tables.add_store(kK, args.k, front, type);
    tables.add_store(kKTail, args.k_tail, args.tail_size, type);
    tables.add_store(kV, args.v, args.value_size, type);
    tables.add_store(kY, args.y, args.value_size, type);
    if (args.append) {
      tables.add_store(kNewQ, args.q, args.head_size, type);
      tables.add_store(kNewK, args.append->new_k, args.head_size, type);
      tables.add_store(kNewV, args.append->new_v, args.value_size, type);
    }
    Attending& attending = tables.attending;
    attending.sequences = turn.stage(tables.sequences);
    attending.tokens = turn.stage(tables.tokens);
    attending.pages = turn.stage(tables.pages);
    attending.kv_heads = static_cast<int>(args.kv_heads);
    attending.group = static_cast<int>(args.q_heads / args.kv_heads);
    if (args.append) {
      carry_over(turn, args, args.append->past_k, args.k);
      carry_over(turn, args, args.append->past_v, args.v);
      append_tokens(turn, attending, static_cast<int>(tables.tokens.size()), args.rotary, attends);
    }
    if (attends) flash_attention(turn, attending, work, type, args.scale, args.softcap);
    if (std::ssize(tables.tokens) >= kManyTokens) turn->start();
  }

 private:
  bool splits_;
};

}  // namespace

std::unique_ptr<AttentionKernel> make_attention(const std::string& name) {
  return std::make_unique<Attention>(name != kCudaUnsplitKernel);
}

}  // namespace catlass::cuda
