// What runs attention, the rotary embedding and the RMS norm where a graph spells them out in plain ops.
// ep/patterns/ finds them, and sets the attributes.
#include "nodes/own/shared.h"
#include "nodes/stock/operands.h"
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

// The shapes are known only in a run, and plain ops broadcast in more ways than these kernels do.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(parts..., "; the option fuse=0 leaves these nodes to the CPU provider");
}

// A tensor as [batch, heads, tokens, size]. `axes` has its stored axis for each of those.
struct View {
  View(const Tensor& tensor, const Integers& axes = {0, 1, 2, 3}) {
    if (tensor.shape.rank() > 4)
      refuse("an operand has shape ", tensor.shape, ", but needs at most four axes");
    Shape stored;
    for (int axis = -4; axis < 0; ++axis) stored.append(-axis > tensor.shape.rank() ? 1 : tensor.shape[axis]);
    for (const int64_t axis : axes) shape.append(stored[static_cast<int>(axis)]);
    // An axis of 1 is broadcast.
    const auto stride = [&](int axis) {
      return shape[axis] == 1 ? 0 : stored.count(static_cast<int>(axes[axis]) + 1, 4);
    };
    heads = {const_cast<void*>(tensor.data), tensor.dtype, stride(0), stride(1), stride(2)};
  }

  // Of one part of a tensor [batch, tokens, width]. `columns` has a head's size, the number of parts, and
  // this part. `axes` refers to [batch, tokens, heads, size].
  View(const Tensor& tensor, const Integers& axes, const Integers& columns) {
    const int64_t size = columns[0];
    const int64_t parts = columns[1];
    if (tensor.shape.rank() != 3 || tensor.shape[2] % checked_product(parts, size) != 0)
      refuse("an operand has shape ", tensor.shape, ", but needs [batch, tokens, ", parts, " x heads x ",
             size, "]");
    const int64_t width = tensor.shape[2] / parts;
    const int64_t sizes[] = {tensor.shape[0], tensor.shape[1], width / size, size};
    const int64_t strides[] = {tensor.shape.count(1, 3), tensor.shape[2], size, 1};
    for (const int64_t axis : axes) shape.append(sizes[axis]);
    const auto stride = [&](int axis) { return shape[axis] == 1 ? 0 : strides[axes[axis]]; };
    heads = {const_cast<void*>(advance(tensor.data, tensor.dtype, columns[2] * width)), tensor.dtype,
             stride(0), stride(1), stride(2)};
  }

  // Whether its first axes broadcast to those of `full`.
  bool fits(const Shape& full, int axes) const {
    return std::equal(shape.begin(), shape.begin() + axes, full.begin(),
                      [](int64_t size, int64_t needed) { return size == needed || size == 1; });
  }

  Shape shape;
  Heads heads;
};

View output_view(const Call& call, DType type, const Shape& shape, const Integers& axes) {
  Shape stored = shape;
  for (int axis = 0; axis < 4; ++axis) stored = stored.with(static_cast<int>(axes[axis]), shape[axis]);
  return {{type, stored, call.output(0, stored)}, axes};
}

class Attention final : public FloatAttention {
 public:
  enum : size_t { kQ, kK, kV, kMask, kFactor, kSecondFactor, kCos, kSin };

  Attention(const Node& node, const KernelChoice& choice)
      : FloatAttention(node, choice),
        axes_{node.list("q_axes"), node.list("k_axes"), node.list("v_axes"), node.list("y_axes")},
        columns_{node.list("q_columns"), node.list("k_columns"), node.list("v_columns")},
        table_axes_(node.list("table_axes")),
        repeats_(node.integer("repeats")),
        scale_(node.real("scale")),
        cuts_mask_(node.flag("cuts_mask")),
        joins_heads_(node.flag("joins_heads")) {
    require_same_type(node, {kQ, kK, kV, kCos, kSin});
  }

  void run(const Call& call) const override {
    const View q = operand(call, kQ);
    const View k = operand(call, kK);
    const View v = operand(call, kV);
    const View mask(call.input(kMask));
    const auto broadcast = [](int64_t a, int64_t b) { return a == 1 ? b : a; };
    const int64_t kv_heads = broadcast(k.shape[1], v.shape[1]), keys = k.shape[2];
    const Shape full = {broadcast(broadcast(q.shape[0], k.shape[0]), broadcast(v.shape[0], mask.shape[0])),
                        broadcast(broadcast(q.shape[1], kv_heads * repeats_), mask.shape[1]),
                        broadcast(q.shape[2], mask.shape[2]), v.shape[3]};
    const Shape cache = full.with(1, kv_heads);
    const bool has_mask = bool(call.input(kMask)),
               covers = cuts_mask_ ? mask.shape[3] >= keys : mask.shape[3] == keys;
    if (!q.fits(full, 3) || !k.fits(cache, 2) || !v.fits(cache, 2) || !mask.fits(full, 3) ||
        q.shape[3] != k.shape[3] || v.shape[2] != keys ||
        (kv_heads * repeats_ != 1 && kv_heads * repeats_ != full[1]) || (has_mask && !covers) ||
        (joins_heads_ && q.shape.with(3, full[3]) != full)) {
      refuse("the queries ", q.shape, ", keys ", k.shape, ", values ", v.shape, " and mask ", mask.shape,
             " do not fit each other");
    }
    AttentionArgs args;
    if (joins_heads_) {
      const Shape joined = {full[0], full[2], full[1] * full[3]};
      args.y = Heads::token_major({q.heads.dtype, joined, call.output(0, joined)}, full[3]);
    } else {
      args.y = output_view(call, q.heads.dtype, full, axes_[3]).heads;
    }
    if (full.count() == 0) return;
    args.set_sizes(full.with(3, q.shape[3]), k.shape.with(0, full[0]).with(1, kv_heads),
                   v.shape.with(0, full[0]).with(1, kv_heads));
    args.q = q.heads;
    args.k = k.heads;
    args.v = v.heads;
    args.mask = mask.heads;
    args.scale = scale_ * number(call.input(kFactor)) * number(call.input(kSecondFactor));
    args.sequences.resize(full[0]);
    for (Sequence& sequence : args.sequences) sequence.visible.assign(full[2], {0, keys});
    if (call.input(kCos)) set_rotary(call, keys, args);
    attend(args, call);
  }

 private:
  View operand(const Call& call, size_t index) const {
    if (columns_[index].empty()) return {call.input(index), axes_[index]};
    return {call.input(index), axes_[index], columns_[index]};
  }

  // The tables hold each angle twice.
  void set_rotary(const Call& call, int64_t keys, AttentionArgs& args) const {
    const View cos(call.input(kCos), table_axes_);
    const View sin(call.input(kSin), table_axes_);
    const int64_t batch = std::ssize(args.sequences);
    if (sin.shape != cos.shape || !cos.fits({batch, 1, keys}, 3) || cos.shape[3] != args.head_size ||
        keys != args.queries) {
      refuse(args.queries, " queries and ", keys, " keys of size ", args.head_size,
             " do not fit cosines of shape ", cos.shape, " and sines of shape ", sin.shape);
    }
    Rotary& rotary = args.rotary;
    rotary.pairs = args.head_size / 2;
    rotary.turns_keys = true;
    if (cos.shape[0] == 1) rotary.starts.assign(batch, 0);
    const auto first_halves = [&](const View& table) {
      std::vector<float> halves, widened;
      halves.reserve(table.shape[0] * keys * rotary.pairs);
      for (int64_t row = 0; row < table.shape[0] * keys; ++row) {
        const Tensor half = {table.heads.dtype, {rotary.pairs}, table.heads.at(row / keys, 0, row % keys)};
        const float* floats = as_floats(half, widened);
        halves.insert(halves.end(), floats, floats + rotary.pairs);
      }
      return halves;
    };
    rotary.cos = first_halves(cos);
    rotary.sin = first_halves(sin);
  }

  static float number(const Tensor& factor) {
    if (factor && factor.shape.count() != 1)
      refuse("a scale has shape ", factor.shape, ", but must be one number");
    return factor ? read_float(factor.data, factor.dtype, 0) : 1;
  }

  Integers axes_[4];
  Integers columns_[3];
  Integers table_axes_;
  int64_t repeats_;
  float scale_;
  bool cuts_mask_;
  bool joins_heads_;
};

class Rotation final : public KernelAdapter<RotaryKernel> {
 public:
  Rotation(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice), axes_(node.list("x_axes")), half_(node.integer("half")) {
    require_same_type(node, {0, 1, 2});
  }

  void run(const Call& call) const override {
    const View x(call.input(0), axes_), cos(call.input(1)), sin(call.input(2));
    Shape full = x.shape;
    for (int axis = 0; axis < 3; ++axis) {
      for (const View* table : {&cos, &sin})
        full = full[axis] == 1 ? full.with(axis, table->shape[axis]) : full;
    }
    const int64_t size = x.shape[3];
    if (!cos.fits(full, 3) || !sin.fits(full, 3) || cos.shape[3] != size || sin.shape[3] != size ||
        size != 2 * (half_ ? half_ : size / 2))
      refuse("heads of shape ", x.shape, " do not fit cosines of shape ", cos.shape, " and sines of shape ",
             sin.shape);
    const View y = output_view(call, x.heads.dtype, full, {0, 1, 2, 3});
    if (full.count() > 0)
      kernel_->run({full, x.heads, y.heads, cos.heads, sin.heads, size / 2, false, true}, call);
  }

 private:
  Integers axes_;
  int64_t half_;  // 0 if the graph takes it from the size
};

OpDef spelled_op(const char* type, AdapterFactory adapter, std::vector<Port> inputs,
                 std::vector<AttributeDef> attributes) {
  return {.domain = kOnnx,
          .type = type,
          .inputs = std::move(inputs),
          .outputs = {{"y", kFloats}},
          .attributes = std::move(attributes),
          .adapter = adapter,
          .only_fused = true};
}

const Integers kInOrder = {0, 1, 2, 3};

}  // namespace

std::vector<OpDef> spelled_ops() {
  return {spelled_op("Softmax", factory_of<Attention>,
                     {{"q", kFloats},
                      {"k", kFloats},
                      {"v", kFloats},
                      {"mask", {DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBfloat16}, true},
                      {"factor", kFloats, true},
                      {"second_factor", kFloats, true},
                      {"cos", kFloats, true},
                      {"sin", kFloats, true}},
                     {{"q_axes", kInOrder},
                      {"k_axes", kInOrder},
                      {"v_axes", kInOrder},
                      {"y_axes", kInOrder},
                      {"table_axes", kInOrder},
                      {"q_columns", Integers{}},
                      {"k_columns", Integers{}},
                      {"v_columns", Integers{}},
                      {"joins_heads", 0},
                      {"repeats", 1},
                      {"scale", 1.0f},
                      {"cuts_mask", 0}}),
          spelled_op("Neg", factory_of<Rotation>, {{"x", kFloats}, {"cos", kFloats}, {"sin", kFloats}},
                     {{"x_axes", kInOrder}, {"half", 0}}),
          spelled_op("ReduceMean", rms_norm_op().adapter, {{"x", kFloats}, {"weight", kFloats}},
                     {{"epsilon", 0.0f}})};
}

}  // namespace catlass
