// Attention over sequences of unequal lengths, and its latent form.
#include "nodes/library/library.h"
#include "ops/sequences.h"

namespace catlass {
namespace {

class SequenceAdapter : public KernelAdapter<AttentionKernel> {
 protected:
  SequenceAdapter(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        mask_(static_cast<CausalMask>(node.choice("mask", kCausalMaskNames))),
        scale_(node.real("scale")) {}

  void attend(const Call& call, const SequenceBatch& batch) const {
    batch.lower([&](const AttentionArgs& args) { run_and_report(args, call); });
  }

  static TokenStore output(const Call& call, const TokenStore& q, int64_t size) {
    const Shape shape = q.tensor.shape.with(-1, size);
    return {"o", {q.tensor.dtype, shape, call.output(0, shape)}, q.layout};
  }

  CausalMask mask_;
  float scale_;
};

TokenLayout cache_layout(const Node& node) {
  const int index = node.choice("cache_layout", std::array{"token_major", "head_major", "nz"});
  return static_cast<TokenLayout>(static_cast<int>(TokenLayout::kTokenMajor) + index);
}

class Attention final : public SequenceAdapter {
 public:
  enum : size_t { kQ, kK, kV, kQLens, kKvLens, kBlockTable, kSelectIdx, kSelectNum };

  Attention(const Node& node, const KernelChoice& choice)
      : SequenceAdapter(node, choice),
        layout_(static_cast<TokenLayout>(node.choice("layout", std::array{"TND", "BNSD"}))),
        kv_layout_(cache_layout(node)),
        block_shape_(node.list("block_shape")) {
    require_same_type(node, {kQ, kK, kV});
    if (!node.input(kBlockTable) && kv_layout_ != TokenLayout::kTokenMajor)
      fail("cache_layout needs a block_table");
    if (!node.input(kBlockTable)) kv_layout_ = layout_;
    if (bool(node.input(kSelectIdx)) != bool(node.input(kSelectNum)))
      fail("select_idx and select_num go together");
    const auto is_size = [](int64_t size) { return size > 0 && size <= kMaxMatrixSide; };
    if (node.input(kSelectIdx) && (block_shape_.size() != 2 || !std::ranges::all_of(block_shape_, is_size)))
      fail("attribute block_shape is [", join(block_shape_), "], but select_idx needs two positive sizes");
  }

  void run(const Call& call) const override {
    const TokenStore q("q", call.input(kQ), layout_), k("k", call.input(kK), kv_layout_),
        v("v", call.input(kV), kv_layout_);
    std::optional<BlockSelection> selection;
    if (call.input(kSelectIdx))
      selection = {call.input(kSelectIdx), call.input(kSelectNum), block_shape_[0], block_shape_[1]};
    attend(call, {q,
                  k,
                  v,
                  output(call, q, v.size),
                  {},
                  {},
                  call.input(kQLens),
                  call.input(kKvLens),
                  call.input(kBlockTable),
                  selection,
                  mask_,
                  scale_});
  }

  static std::vector<OutputRule> infer(const Node& node) {
    auto extents = extents_of(node, kQ);
    const Shape& v = node.input(kV).shape;
    if (!extents || v.rank() < 3) return {};
    extents->back() = v.rank() == 5 ? Extent::product(v[2], v[4]) : Extent{kV, v.rank() - 1};
    return {{node.input(kQ).dtype, *extents}};
  }

 private:
  TokenLayout layout_, kv_layout_;
  Integers block_shape_;
};

class Mla final : public SequenceAdapter {
 public:
  enum : size_t { kQ, kQRope, kKvCache, kRopeCache, kBlockTable, kQLens, kKvLens };

  Mla(const Node& node, const KernelChoice& choice) : SequenceAdapter(node, choice) {
    require_same_type(node, {kQ, kQRope, kKvCache, kRopeCache});
  }

  void run(const Call& call) const override {
    const TokenStore q("q", call.input(kQ), TokenLayout::kTnd),
        q_rope("q_rope", call.input(kQRope), TokenLayout::kTnd);
    const TokenStore latent("kv_cache", call.input(kKvCache), TokenLayout::kTokenMajor);
    const TokenStore rope("rope_cache", call.input(kRopeCache), TokenLayout::kTokenMajor);
    q.require_same_tokens(q_rope);
    require_shape("kv_cache", latent.tensor, {{latent.outer, latent.tokens, 1, q.size}});
    require_shape("rope_cache", rope.tensor, {{latent.outer, latent.tokens, 1, q_rope.size}});
    attend(call, {q,
                  latent,
                  latent,
                  output(call, q, q.size),
                  q_rope,
                  rope,
                  call.input(kQLens),
                  call.input(kKvLens),
                  call.input(kBlockTable),
                  {},
                  mask_,
                  scale_});
  }
};

}  // namespace

OpDef sequence_attention_op() {
  return {.domain = kDomain,
          .type = "Attention",
          .inputs = {{"q", kFloats},
                     {"k", kFloats},
                     {"v", kFloats},
                     {"q_lens", kInt64},
                     {"kv_lens", kInt64},
                     {"block_table", {DType::kInt32}, true},
                     {"select_idx", kInt64, true},
                     {"select_num", kInt64, true}},
          .outputs = {{"o", kFloats}},
          .attributes = {{"layout", "TND"},
                         {"scale", 0.0f},
                         {"mask", "none"},
                         {"cache_layout", "token_major"},
                         {"block_shape", Integers{}},
                         {"variant", "auto"}},
          .adapter = factory_of<Attention>,
          .infer = Attention::infer};
}

OpDef mla_op() {
  return {.domain = kDomain,
          .type = "Mla",
          .inputs = {{"q", kFloats},
                     {"q_rope", kFloats},
                     {"kv_cache", kFloats},
                     {"rope_cache", kFloats},
                     {"block_table", {DType::kInt32}},
                     {"q_lens", kInt64},
                     {"kv_lens", kInt64}},
          .outputs = {{"o", kFloats}},
          .attributes = {{"scale", 0.0f}, {"mask", "none"}, {"variant", "auto"}},
          .adapter = factory_of<Mla>,
          .infer = infer_like<Mla::kQ>};
}

}  // namespace catlass
