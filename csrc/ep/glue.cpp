#include "ep/glue.h"

#include "ep/node_kernel.h"
#include "ep/one_node_session.h"
#include "ep/patterns/group.h"
#include "ep/read.h"
#include "nodes/stock/stock.h"

namespace catlass::ep {
namespace {

// onnxruntime may fuse other ops with their neighbours, and one by one they would then give other bits.
constexpr std::string_view kGlueOps[] = {"Add",         "And",  "Cast",      "Concat",    "Gather", "Greater",
                                         "LessOrEqual", "Max",  "Mul",       "ScatterND", "Split",  "Squeeze",
                                         "Sub",         "Tanh", "Transpose", "Unsqueeze", "Where"};
// Glue keeps copies of its constants. The largest in an export is GPT-2's table of positions.
constexpr int64_t kMostCopiedElements = 1 << 22;

template <class Operation>
class Elementwise final : public Adapter {
 public:
  void run(const Call& call) const override {
    const Tensor a = call.input(0), b = call.input(1);
    const bool is_number = b.shape.count() == 1 && b.shape.rank() <= a.shape.rank();
    if (!is_number && a.shape != b.shape)
      fail("the inputs have shapes ", a.shape, " and ", b.shape, "; they must agree");
    const float *left = static_cast<const float*>(a.data), *right = static_cast<const float*>(b.data);
    float* y = static_cast<float*>(call.output(0, a.shape));
    const int64_t count = a.shape.count();
    if (is_number) {
      std::transform(left, left + count, y, [number = *right](float x) { return Operation()(x, number); });
    } else {
      std::transform(left, left + count, right, y, Operation());
    }
  }
};

// A one-node session costs about 10 microseconds a run. The ops that most decoders have get our own
// adapters, which give the same bits, since they only copy or round once.
std::shared_ptr<Adapter> quick_adapter(const GraphNode& node, const Options& options) try {
  for (const OpDef& op : take_ops()) {
    if (!node.is(op.type)) continue;
    const Node read = Group{&op, node, {}, node.inputs()}.read();
    op.check_inputs(read);
    return op.adapter.create(read, {"", options});
  }
  const StaticInput a = node.input(0).declared(), b = node.input(1).declared();
  if (a.dtype != DType::kFloat32 || a.shape.rank() == 0 || !b.has_shape) return nullptr;
  if (a.shape != b.shape && b.shape != Shape{} && b.shape != Shape{1}) return nullptr;
  if (node.is("Add")) return std::make_shared<Elementwise<std::plus<float>>>();
  return node.is("Mul") ? std::make_shared<Elementwise<std::multiplies<float>>>() : nullptr;
} catch (const Declined&) {
  return nullptr;
}

}  // namespace

void Glue::offer(const GraphNode& node, bool is_taken, const Options& options, SessionRecord& session) {
  const auto glue = std::make_shared<Runnable>(Node{});
  glue->label = label(node.op_type(), node.name().empty() ? node.output().name() : node.name());
  nodes_[node.output().name()] = glue;
  for (const GraphValue& output : node.outputs()) session.set_producer(output.name(), glue);
  if (is_taken || !node.domain().empty() || std::ranges::count(kGlueOps, node.op_type()) == 0) return;
  try {
    for (const GraphValue& input : node.inputs()) {
      if (input.is_constant() && input.declared().shape.count() > kMostCopiedElements)
        decline("a constant has more than ", kMostCopiedElements, " elements");
      glue->inputs.push_back(input.is_constant() ? Runnable::Input{"", copy_of(input.read())}
                                                 : Runnable::Input{input.name(), {}});
    }
    for (const GraphValue& output : node.outputs()) {
      glue->outputs.push_back(output.name());
      glue->output_types.push_back(output.declared().dtype);
    }
    glue->adapter = quick_adapter(node, options);
    if (glue->adapter) return;
    // Equal nodes of different layers share one session.
    glue->adapter = sessions_.emplace(one_node_model(node), make_one_node_session(node)).first->second;
  } catch (const std::runtime_error& reason) {
    // The CPU provider may still run the node, so this must not fail the session.
    glue->label += concat(" (", reason.what(), ")");
  }
}

}  // namespace catlass::ep
