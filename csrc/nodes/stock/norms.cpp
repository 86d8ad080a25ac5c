// The plain and the skip layer norms, centred or RMS.
#include "nodes/stock/stock.h"

namespace catlass {
namespace {

constexpr size_t kNone = SIZE_MAX;

// Where a form keeps each input and output.
struct Form {
  bool centered;
  size_t residual, weight, bias, input_bias;
  size_t mean, inverse_deviation, sum;
};

template <Form form>
class Norm final : public KernelAdapter<NormKernel> {
 public:
  Norm(const Node& node, const KernelChoice& choice)
      : KernelAdapter(choice),
        wants_mean_(node.has_output(form.mean)),
        wants_deviation_(node.has_output(form.inverse_deviation)),
        wants_sum_(node.has_output(form.sum)) {
    require_same_type(node, {0, form.residual, form.input_bias});
    require_same_type(node, {form.weight, form.bias});
    if (node.output_types.at(0) != node.input(0).dtype) decline("its output's type is not its input's");
    fixed_.centered = form.centered;
    fixed_.epsilon = node.real("epsilon");
    if (form.residual != kNone) return;
    fixed_.axis =
        static_cast<int>(std::clamp<int64_t>(node.integer("axis"), -Shape::kMaxRank - 1, Shape::kMaxRank));
    for (const size_t index : {form.weight, form.bias}) {
      if (node.input(index)) require_one_row(node.input(0), node.input(index));
    }
  }

  void run(const Call& call) const override {
    NormArgs args = fixed_;
    args.x = call.input(0);
    args.residual = call.input(form.residual);
    args.input_bias = call.input(form.input_bias);
    args.weight = call.input(form.weight);
    args.bias = call.input(form.bias);
    args.check();
    Shape statistics = args.x.shape;
    for (int axis = args.axis < 0 ? args.axis + statistics.rank() : args.axis; axis < statistics.rank();
         ++axis) {
      statistics = statistics.with(axis, 1);
    }
    if (args.width() == 0 && statistics.count() > 0)
      fail("the input has shape ", args.x.shape, ", so its rows are empty");
    args.y = call.output(0, args.x.shape);
    if (wants_mean_) args.mean = static_cast<float*>(call.output(form.mean, statistics));
    if (wants_deviation_)
      args.inverse_deviation = static_cast<float*>(call.output(form.inverse_deviation, statistics));
    if (wants_sum_) args.sum = call.output(form.sum, args.x.shape);
    if (args.x.shape.count() > 0) kernel_->run(args, call);
  }

 private:
  // The specification also lets the scale and the bias broadcast.
  void require_one_row(const StaticInput& x, const StaticInput& row) const {
    const int axes = fixed_.axis < 0 ? -fixed_.axis : x.has_shape ? x.shape.rank() - fixed_.axis : -1;
    bool fits = row.has_shape && row.shape.rank() == axes;
    for (int axis = -1; fits && axis >= -axes; --axis) {
      const bool known = x.has_shape && -axis <= x.shape.rank() && x.shape[axis] >= 0;
      fits = row.shape[axis] > 1 || (known && row.shape[axis] == x.shape[axis]);
    }
    if (!fits) decline("its scale or bias may be broadcast");
  }

  bool wants_mean_, wants_deviation_, wants_sum_;
  NormArgs fixed_;
};

template <Form form>
OpDef plain(const char* type, int first_version, int last_version) {
  OpDef op = {.domain = kOnnx,
              .type = type,
              .inputs = {{"X", kFloats}, {"scale", kFloats}},
              .outputs = {{"Y", kFloats}},
              .attributes = {{"axis", -1}, {"epsilon", 1e-5f}, fixed("stash_type", 1)},
              .adapter = factory_of<Norm<form>>,
              .first_version = first_version,
              .last_version = last_version};
  if (form.bias != kNone) op.inputs.push_back({"bias", kFloats, true});
  if (form.mean != kNone) op.outputs.push_back({"mean", kFloat32, true});
  if (form.inverse_deviation != kNone) op.outputs.push_back({"inv_std_dev", kFloat32, true});
  return op;
}

template <Form form>
OpDef skip(const char* type) {
  OpDef op = {.domain = kMicrosoft,
              .type = type,
              .inputs = {{"input", kFloats}, {"skip", kFloats}, {"gamma", kFloats}},
              .outputs = {{"output", kFloats},
                          {"mean", kFloat32, true},
                          {"inv_std_var", kFloat32, true},
                          {"sum", kFloats, true}},
              .attributes = {{"epsilon", 1e-12f}},
              .adapter = factory_of<Norm<form>>};
  if (form.bias != kNone) op.inputs.push_back({"beta", kFloats, true});
  op.inputs.push_back({"bias", kFloats, true});
  return op;
}

}  // namespace

std::vector<OpDef> norm_ops() {
  return {plain<Form{true, kNone, 1, 2, kNone, 1, 2, kNone}>("LayerNormalization", 1, 17),
          plain<Form{false, kNone, 1, kNone, kNone, kNone, 1, kNone}>("SimplifiedLayerNormalization", 1, 1),
          plain<Form{false, kNone, 1, kNone, kNone, kNone, kNone, kNone}>("RMSNormalization", 23, 23),
          skip<Form{true, 1, 2, 3, 4, 1, 2, 3}>("SkipLayerNormalization"),
          skip<Form{false, 1, 2, kNone, 3, 1, 2, 3}>("SkipSimplifiedLayerNormalization")};
}

}  // namespace catlass
