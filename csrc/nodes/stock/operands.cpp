#include "nodes/stock/operands.h"

namespace catlass {

int64_t GrowingCache::add(const Call& call, size_t past_index, const bool (&wanted)[2], const HeadsInput& k,
                          const HeadsInput& v, AttentionArgs& args) {
  if (!call.input(past_index) && !call.input(past_index + 1) && !wanted[0] && !wanted[1]) return 0;
  const Tensor past_key = call.input(past_index), past_value = call.input(past_index + 1);
  Append append;
  append.new_k = k.heads;
  append.new_v = v.heads;
  append.tokens = k.shape[2];
  if (past_key || past_value) {
    append.past_slots = past_key.shape.rank() == 4 ? past_key.shape[2] : 0;
    if (past_key.shape != k.shape.with(2, append.past_slots) ||
        past_value.shape != v.shape.with(2, append.past_slots)) {
      fail("past_key and past_value have shapes ", past_key.shape, " and ", past_value.shape,
           ", but must be like ", k.shape, " and ", v.shape, " with one length of their own");
    }
    append.past_k = Heads::head_major(past_key);
    append.past_v = Heads::head_major(past_value);
  }
  append.slots = append.past_slots + append.tokens;
  const auto present = [&](size_t index, const HeadsInput& operand) {
    const Shape shape = operand.shape.with(2, append.slots);
    if (!wanted[index]) unwanted_[index] = Buffer<float>(shape.count());
    return Heads::head_major({operand.heads.dtype, shape,
                              wanted[index] ? call.output(index + 1, shape) : unwanted_[index].data()});
  };
  args.k = present(0, k);
  args.v = present(1, v);
  args.append = append;
  return append.past_slots;
}

StockDecoderAttention::StockDecoderAttention(const Node& node, const KernelChoice& choice, size_t gains)
    : KernelAdapter(choice),
      window_(node.integer("local_window_size")),
      scale_(node.real("scale")),
      rotates_(node.integer("do_rotary") == 1),
      gains_(gains) {
  if (bool(node.input(gains)) != bool(node.input(gains + 1)))
    decline("it has a norm for only one of queries and keys");
  if (node.input(gains)) norm_ = choice.helper<NormKernel>();
  for (int index = 0; const char* name : {"q_norm_epsilon", "k_norm_epsilon"}) {
    const bool is_given = node.attributes.contains(name) && node.real(name) > 0;
    epsilons_[index++] = node.real(is_given ? name : "qk_norm_epsilon");
  }
  if (window_ == 0) decline("local_window_size=0 is not supported");
  fixed_.q_heads = node.integer("num_heads");
  fixed_.kv_heads = node.integer("kv_num_heads");
  fixed_.softcap = node.real("softcap");
  fixed_.rotary.interleaved = node.integer("rotary_interleaved") == 1;
  fixed_.head_size = fixed_.value_size = 1;  // until a run tells them
}

StockDecoderAttention::Parts StockDecoderAttention::read_new_tokens(const Call& call, int rank,
                                                                    AttentionArgs& args) const {
  const Tensor query = call.input(0), key = call.input(1), value = call.input(2);
  const bool packed = !key && !value;
  const int64_t heads = args.q_heads + (packed ? 2 * args.kv_heads : 0);
  if (query.shape.rank() != rank || query.shape[-1] % heads != 0)
    fail("query has shape ", query.shape, ", but needs [", rank == 3 ? "batch, " : "", "tokens, ", heads,
         " x head size]");
  const int64_t size = args.head_size = args.value_size = query.shape[-1] / heads;
  args.check_heads();
  const Shape needed = query.shape.with(-1, args.kv_heads * size);
  const bool shares_cache = rank == 3 && key.shape == needed.with(1, 0) && value.shape == key.shape;
  if (!packed && !shares_cache && (key.shape != needed || value.shape != needed))
    fail("key and value have shapes ", key.shape, " and ", value.shape, ", but both need ", needed);
  Parts parts = {{query},
                 packed ? Part{query, args.q_heads * size} : Part{key},
                 packed ? Part{query, (args.q_heads + args.kv_heads) * size} : Part{value},
                 {}};
  if (norm_) {
    normalize(call, 0, args.q_heads, size, parts.q, parts.normed[0]);
    normalize(call, 1, args.kv_heads, size, parts.k, parts.normed[1]);
  }
  return parts;
}

void StockDecoderAttention::normalize(const Call& call, size_t index, int64_t heads, int64_t size, Part& part,
                                      std::vector<float>& normed) const {
  const Tensor given = call.input(gains_ + index);
  require_shape(index ? "k_norm_weight" : "q_norm_weight", given, {size});
  std::vector<float> gains(heads * size), widened;
  for (int64_t i = 0; i < std::ssize(gains); ++i) gains[i] = read_float(given.data, given.dtype, i % size);
  const Shape& shape = part.tensor.shape;
  normed.resize(shape.count());
  const Tensor x = {DType::kFloat32, shape, as_floats(part.tensor, widened)};
  if (!normed.empty())
    norm_->run(
        HeadNormArgs{
            x, {DType::kFloat32, {heads, size}, gains.data()}, epsilons_[index], part.first, normed.data()},
        call);
  part.tensor = {DType::kFloat32, shape, normed.data()};
}

void add_rotation(const Tensor& cos, const Tensor& sin, int64_t position, Rotary& rotary) {
  if (cos.shape.rank() != 2 || sin.shape != cos.shape)
    fail("cos_cache and sin_cache have shapes ", cos.shape, " and ", sin.shape,
         ", but both need [positions, pairs]");
  if (position < 0 || position >= cos.shape[0])
    fail("a token has position ", position, ", but cos_cache has only ", cos.shape[0], " rows");
  rotary.pairs = cos.shape[1];
  const auto add_row = [&](const Tensor& table, std::vector<float>& to) {
    const int64_t first = position * rotary.pairs;
    if (table.dtype == DType::kFloat32) {
      const float* row = static_cast<const float*>(table.data) + first;
      to.insert(to.end(), row, row + rotary.pairs);
      return;
    }
    for (int64_t i = first; i < first + rotary.pairs; ++i)
      to.push_back(read_float(table.data, table.dtype, i));
  };
  add_row(cos, rotary.cos);
  add_row(sin, rotary.sin);
}

}  // namespace catlass
