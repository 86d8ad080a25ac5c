#include "ops/sequences.h"

#include <array>

#include "ops/paged_batch.h"

namespace catlass {
namespace {

// Key slots that may be listed at once; block sparsity lists them for each head and block of queries.
constexpr int64_t kMostSlots = 1 << 20;

// Turns a batch into the kernels' sequences. Under block sparsity, each head of each query block is one.
class Lowering {
 public:
  Lowering(const SequenceBatch& batch, const std::function<void(const AttentionArgs&)>& run)
      : batch_(batch),
        run_(run),
        q_lens_(batch.q.read_lengths("q_lens", batch.q_lens)),
        kv_lens_(batch.k.read_lengths("kv_lens", batch.kv_lens)) {
    if (q_lens_.size() != kv_lens_.size())
      fail("q_lens has ", q_lens_.size(), " entries, but kv_lens has ", kv_lens_.size());
    const Shape& table = batch.block_table.shape;
    if (batch.k.is_paged() && (table.rank() != 2 || table[0] != std::ssize(kv_lens_)))
      fail("block_table has shape ", table, ", but needs [", kv_lens_.size(), ", pages]");
    batch.k.require_same_tokens(batch.v);
    if (batch.q.size != batch.k.size)
      fail("queries have ", batch.q.size, " elements, but keys have ", batch.k.size);
    args_.q_heads = batch.q.heads;
    args_.kv_heads = batch.k.heads;
    args_.tail_size = batch.q_tail ? batch.q_tail->size : 0;
    args_.head_size = batch.q.size + args_.tail_size;
    args_.value_size = batch.v.size;
    args_.check_heads();
    args_.set_scale(batch.scale);
    if (batch.selection) check_selection(*batch.selection);
  }

  void run() {
    const TokenStore& y = batch_.y;
    const bool padded = y.layout == TokenLayout::kBnsd &&
                        std::ranges::any_of(q_lens_, [&](int64_t n) { return n < y.tokens; });
    if (padded)
      std::fill_n(static_cast<char*>(y.view.data), y.tensor.shape.count() * size_of(y.tensor.dtype), 0);
    for (size_t index = 0, query_block = 0; index < q_lens_.size(); ++index) {
      const Range queries = {0, q_lens_[index]};
      const Sequence whole = all_keys(index);
      if (!batch_.selection) add(index, 0, queries, {{0, kv_lens_[index]}}, whole);
      for (int64_t block = 0; batch_.selection && block * batch_.selection->query_block < queries.end;
           ++block, ++query_block) {
        for (int64_t head = 0; head < batch_.q.heads; ++head)
          add(index, head, piece(queries.end, batch_.selection->query_block, block),
              selected(index, query_block, head), whole);
      }
      first_query_ += q_lens_[index];
      first_key_ += batch_.k.is_paged() ? 0 : kv_lens_[index];
    }
    flush();
  }

 private:
  enum { kQ, kY, kK, kV, kStores };

  void check_selection(const BlockSelection& selection) {
    int64_t blocks = 0;
    for (const int64_t length : q_lens_) blocks += ceil_div(length, selection.query_block);
    const Shape counts = {blocks, batch_.q.heads}, &indices = selection.indices.shape;
    if (selection.counts.shape != counts || indices.rank() != 3 || Shape{indices[0], indices[1]} != counts)
      fail("select_num has shape ", selection.counts.shape, " and select_idx ", indices,
           ", but both must start with ", counts);
    args_.q_heads = args_.kv_heads = 1;
  }

  // Where a sequence's keys lie, before any selection.
  Sequence all_keys(size_t index) const {
    const TokenStore& pool = batch_.k;
    Sequence whole;
    if (!pool.is_paged() || kv_lens_[index] == 0) return whole;
    whole.pages = checked_pages(batch_.block_table, index, kv_lens_[index], pool.outer, pool.tokens);
    whole.page_tokens = pool.tokens;
    return whole;
  }

  std::vector<Range> selected(size_t index, int64_t query_block, int64_t head) const {
    const BlockSelection& selection = *batch_.selection;
    const int64_t entry = query_block * batch_.q.heads + head, width = selection.indices.shape[2];
    const int64_t count = static_cast<const int64_t*>(selection.counts.data)[entry];
    if (count < 0 || count > width)
      fail("select_num[", query_block, ", ", head, "] is ", count, ", but must be from 0 to ", width);
    std::vector<Range> keys;
    for (int64_t i = 0, lowest = 0, blocks = ceil_div(kv_lens_[index], selection.key_block); i < count; ++i) {
      const int64_t block = static_cast<const int64_t*>(selection.indices.data)[entry * width + i];
      if (block < lowest || block >= blocks) {
        fail("select_idx[", query_block, ", ", head, ", ", i, "] is ", block, ", but must be at least ",
             lowest, ", since the blocks ascend, and below the sequence's ", blocks);
      }
      keys.push_back(piece(kv_lens_[index], selection.key_block, block));
      lowest = block + 1;
    }
    return keys;
  }

  void add(size_t index, int64_t head, Range queries, const std::vector<Range>& keys, const Sequence& whole) {
    if (queries.empty()) return;
    Sequence& sequence = args_.sequences.emplace_back();
    if (!batch_.selection) {
      sequence = whole;
    } else if (keys.size() == 1 && !whole.pages) {
      sequence.first_slot = keys[0].begin;
    } else {
      for (const Range& block : keys) {
        for (int64_t key = block.begin; key < block.end; ++key) sequence.slots.push_back(whole.slot(key));
      }
    }
    const int64_t lead = batch_.mask == CausalMask::kNone      ? kv_lens_[index]
                         : batch_.mask == CausalMask::kTopLeft ? 0
                                                               : kv_lens_[index] - q_lens_[index];
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      int64_t seen = 0;
      for (const Range& block : keys)
        seen += std::clamp<int64_t>(query + lead + 1 - block.begin, 0, block.size());
      sequence.visible.push_back({0, seen});
    }
    const TokenStore* stores[kStores] = {&batch_.q, &batch_.y, &batch_.k, &batch_.v};
    for (int side = 0; side < kStores; ++side) {
      const TokenStore& store = *stores[side];
      const int64_t before = store.layout != TokenLayout::kTnd ? 0 : side < kK ? first_query_ : first_key_;
      const int64_t stored_head = side < kK ? head : head / (batch_.q.heads / batch_.k.heads);
      starts_[side].push_back(index * store.view.batch_stride + stored_head * store.view.head_stride +
                              (before + (side < kK ? queries.begin : 0)) * store.view.token_stride);
    }
    if (batch_.q_tail) tail_starts_.push_back(first_query_ * batch_.q_tail->view.token_stride);
    args_.queries = std::max(args_.queries, queries.size());
    if ((listed_ += std::ssize(sequence.slots)) > kMostSlots) flush();
  }

  void flush() {
    const auto placed = [](Heads view, const std::vector<int64_t>& starts) {
      view.starts = starts.data();
      return view;
    };
    args_.q = placed(batch_.q.view, starts_[kQ]);
    args_.y = placed(batch_.y.view, starts_[kY]);
    args_.k = placed(batch_.k.view, starts_[kK]);
    args_.v = placed(batch_.v.view, starts_[kV]);
    if (batch_.q_tail) {
      args_.q_tail = placed(batch_.q_tail->view, tail_starts_);
      args_.k_tail = batch_.k_tail->view;
    }
    run_(args_);
    args_.sequences.clear();
    starts_ = {};
    tail_starts_.clear();
    args_.queries = listed_ = 0;
  }

  const SequenceBatch& batch_;
  const std::function<void(const AttentionArgs&)>& run_;
  const std::vector<int64_t> q_lens_, kv_lens_;
  AttentionArgs args_;
  std::array<std::vector<int64_t>, kStores> starts_;
  std::vector<int64_t> tail_starts_;
  int64_t first_query_ = 0, first_key_ = 0, listed_ = 0;
};

}  // namespace

TokenStore::TokenStore(const char* name, const Tensor& tensor, TokenLayout layout)
    : name(name), tensor(tensor), layout(layout) {
  constexpr const char* kShapes[] = {"[tokens, heads, D]", "[B, heads, S, D]", "[pages, page, heads, D]",
                                     "[pages, heads, page, D]", "[pages, heads, D / 16, page, 16]"};
  const Shape& shape = tensor.shape;
  const bool tnd = layout == TokenLayout::kTnd, nz = layout == TokenLayout::kNz;
  if (shape.rank() != (tnd ? 3 : nz ? 5 : 4) || (nz && shape[-1] != Heads::kRun))
    fail(name, " has shape ", shape, ", but needs ", kShapes[static_cast<int>(layout)]);
  const int token_axis = tnd ? 0 : layout == TokenLayout::kTokenMajor ? 1 : shape.rank() - 2;
  const int head_axis = layout == TokenLayout::kTokenMajor ? 2 : 1;
  const auto stride = [&](int axis) { return shape.count(axis + 1, shape.rank()); };
  heads = shape[head_axis];
  size = nz ? checked_product(shape[2], Heads::kRun) : shape[-1];
  outer = tnd ? 1 : shape[0];
  tokens = shape[token_axis];
  view = {const_cast<void*>(tensor.data), tensor.dtype, layout == TokenLayout::kBnsd ? stride(0) : 0,
          stride(head_axis), stride(token_axis)};
  if (nz) view.run_stride = stride(2);
  if (is_paged() && layout != TokenLayout::kTokenMajor) {
    view.page_tokens = tokens;
    view.page_stride = stride(0);
  }
}

std::vector<int64_t> TokenStore::read_lengths(const char* lengths_name, const Tensor& lengths) const {
  if (lengths.shape.rank() != 1 || (layout == TokenLayout::kBnsd && lengths.shape[0] != outer))
    fail(lengths_name, " has shape ", lengths.shape, ", but needs one entry for each sequence of ", name,
         ", which is ", tensor.shape);
  const int64_t* first = static_cast<const int64_t*>(lengths.data);
  const std::vector<int64_t> found(first, first + lengths.shape[0]);
  int64_t room = tokens;
  for (size_t index = 0; index < found.size(); ++index) {
    if (found[index] < 0) fail(lengths_name, "[", index, "] is ", found[index], ", but must not be negative");
    if (!is_paged() && found[index] > room)
      fail(lengths_name, "[", index, "] is ", found[index], ", but ", name, " has room for ", room);
    if (layout == TokenLayout::kTnd) room -= found[index];
  }
  if (layout == TokenLayout::kTnd && room > 0)
    fail(lengths_name, " adds up to ", tokens - room, ", but ", name, " has ", tokens, " tokens");
  return found;
}

void TokenStore::require_same_tokens(const TokenStore& other) const {
  if (heads != other.heads || outer != other.outer || tokens != other.tokens)
    fail(name, " has shape ", tensor.shape, " and ", other.name, " ", other.tensor.shape,
         ", but only their head sizes may differ");
}

void SequenceBatch::lower(const std::function<void(const AttentionArgs&)>& run) const {
  Lowering(*this, run).run();
}

}  // namespace catlass
