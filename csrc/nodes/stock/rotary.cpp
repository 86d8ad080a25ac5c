// The rotary embedding as a node of its own, in ONNX's form and in onnxruntime's two.
#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

enum class Form { kOnnx, kMicrosoft, kThreeAxes };

template <Form form>
class RotaryEmbedding final : public KernelAdapter<RotaryKernel> {
 public:
  static constexpr size_t kPositions = form == Form::kOnnx ? 3 : 1, kCos = form == Form::kOnnx ? 1 : 2;

  RotaryEmbedding(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        heads_(node.integer("num_heads")),
        turned_(node.integer("rotary_embedding_dim")),
        interleaved_(node.integer("interleaved") == 1) {
    if (form != Form::kThreeAxes) return;
    sections_ = node.list("mrope_section");
    takes_turns_ = node.flag("mrope_layout");
    if (sections_.size() != 3 || std::ranges::min(sections_) < 0 || std::ranges::max(sections_) > INT32_MAX)
      fail("mrope_section is ", value_json(sections_), ", but needs three sizes");
  }

  void run(const Call& call) const override {
    const Tensor given = call.input(0), cos = call.input(kCos), sin = call.input(kCos + 1),
                 positions = call.input(kPositions);
    if (cos.shape.rank() != (positions ? 2 : 3) || sin.shape != cos.shape || cos.shape[-1] == 0 ||
        given.shape.rank() == 0)
      fail("cos_cache and sin_cache have shapes ", cos.shape, " and ", sin.shape, ", but both need [",
           positions ? "positions" : "batch, tokens", ", pairs]");
    const int64_t heads = heads_ > 0 ? heads_ : given.shape[-1] / (2 * cos.shape[-1]);
    const HeadsInput x("the input", given, heads);
    RotaryArgs args = {x.shape,
                       x.heads,
                       HeadsInput("y", {given.dtype, given.shape, call.output(0, given.shape)}, heads).heads,
                       {},
                       {}};
    args.pairs = (turned_ > 0 ? turned_ : x.shape[3]) / 2;
    args.interleaved = interleaved_;
    if (2 * args.pairs > x.shape[3] || args.pairs > cos.shape[-1])
      fail("it turns ", args.pairs, " pairs, but a head has ", x.shape[3],
           " elements, and cos_cache has shape ", cos.shape);
    const Shape tables = {x.shape[0], x.shape[2], positions ? args.pairs : cos.shape[-1]};
    std::vector<float> looked_up[2];
    for (int i = 0; i < 2; ++i) {
      Tensor table = i ? sin : cos;
      if (positions) table = {DType::kFloat32, tables, look_up(table, positions, tables, looked_up[i])};
      require_shape("cos_cache", table, tables);
      (i ? args.sin : args.cos) = Heads::token_major(table, 0);
    }
    if (x.shape.count() > 0) kernel_->run(args, call);
  }

 private:
  // Which of a token's three positions turns this pair.
  int64_t axis_of(int64_t pair) const {
    if (takes_turns_) return pair < 3 * sections_[pair % 3] ? pair % 3 : 0;
    return (pair >= sections_[0]) + (pair >= sections_[0] + sections_[1]);
  }

  const float* look_up(const Tensor& table, const Tensor& positions, const Shape& shape,
                       std::vector<float>& rows) const {
    // A single number is the first token's position.
    const bool counts_on =
        form == Form::kMicrosoft && positions.shape.rank() < 2 && positions.shape.count() == 1;
    if (!counts_on)
      require_shape("position_ids", positions,
                    form == Form::kThreeAxes ? Shape{3, shape[0], shape[1]} : Shape{shape[0], shape[1]});
    const auto* given = static_cast<const int64_t*>(positions.data);
    const int64_t tokens = shape.rows();
    rows.resize(shape.count());
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t pair = 0; pair < shape[2]; ++pair) {
        const int64_t position = counts_on
                                     ? std::min(*given, table.shape[0]) + token % shape[1]
                                     : given[(form == Form::kThreeAxes ? axis_of(pair) * tokens : 0) + token];
        if (position < 0 || position >= table.shape[0])
          fail("a token has position ", position, ", but cos_cache has only ", table.shape[0], " rows");
        rows[token * shape[2] + pair] = read_float(table.data, table.dtype, position * table.shape[1] + pair);
      }
    }
    return rows.data();
  }

  int64_t heads_, turned_;
  bool interleaved_;
  Integers sections_;
  bool takes_turns_ = false;
};

}  // namespace

std::vector<OpDef> rotary_ops() {
  const Port x = {"input", kFloats}, cos = {"cos_cache", kFloats}, sin = {"sin_cache", kFloats};
  const OpDef onnx = {.domain = kOnnx,
                      .type = "RotaryEmbedding",
                      .inputs = {x, cos, sin, {"position_ids", {DType::kInt64}, true}},
                      .outputs = {{"output", kFloats}},
                      .attributes = {{"num_heads", 0}, {"rotary_embedding_dim", 0}, {"interleaved", 0}},
                      .adapter = factory_of<RotaryEmbedding<Form::kOnnx>>,
                      .first_version = 23,
                      .last_version = 23};
  OpDef microsofts = onnx;
  microsofts.domain = kMicrosoft;
  microsofts.inputs = {x, {"position_ids", {DType::kInt64}}, cos, sin};
  microsofts.attributes.insert(microsofts.attributes.end(),
                               {fixed("scale", 1.0f), fixed("is_packed_batching", 0)});
  microsofts.adapter = factory_of<RotaryEmbedding<Form::kMicrosoft>>;
  microsofts.first_version = microsofts.last_version = 1;
  OpDef three_axes = microsofts;
  three_axes.type = "MRotaryEmbedding";
  three_axes.attributes.insert(three_axes.attributes.end(),
                               {{"mrope_section", Integers{}, true}, {"mrope_layout", 0}});
  three_axes.adapter = factory_of<RotaryEmbedding<Form::kThreeAxes>>;
  return {onnx, microsofts, three_axes};
}

}  // namespace catlass
