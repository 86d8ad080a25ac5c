#include "ep/patterns/attention_operands.h"

#include <cmath>

namespace catlass::ep {
namespace {

// Exporters compute a scale from a head's size in fewer steps than this.
constexpr int kMostScaleSteps = 8;

// Whether just one node needs the elements of a value.
bool is_private(const GraphValue& value) {
  const auto reads_elements = [](const GraphNode& user) { return !user.is("Shape"); };
  return !value.is_graph_output() && std::ranges::count_if(value.users(), reads_elements) <= 1;
}

void undo_transpose(Integers& axes, const Integers& order) {
  for (int64_t& axis : axes) axis = order[axis];
}

int64_t from_front(int64_t axis, int64_t rank) { return axis < 0 ? axis + rank : axis; }

}  // namespace

Arranged untransposed(Arranged table) {
  while (const std::optional<Integers> order = order_of(made_by(table.value, "Transpose"))) {
    undo_transpose(table.axes, *order);
    table.value = table.value.producer()->input(0);
  }
  return table;
}

AttentionOperand OperandTracer::trace(const GraphValue& value, const Integers& axes, bool is_in_scores) {
  AttentionOperand operand = {{value, axes}};
  const bool may_turn = is_in_scores && reach_ >= Reach::kRotary;
  // The kernels need a head's elements side by side, so a transpose that parts them is always taken.
  bool goes_on = reach_ >= Reach::kTransposes && is_private(value);
  while (goes_on || operand.axes[3] != 3) {
    // A rotary embedding reads its input three times.
    if (may_turn && skip_rotary(operand)) continue;
    if (!skip_transpose(operand) && !(is_in_scores && skip_factor(operand.value)) &&
        !skip_flat_transpose(operand) && !skip_repeat(operand))
      break;
    goes_on = reach_ >= Reach::kTransposes && is_private(operand.value);
  }
  const Sizes stored = shapes_.shape(operand.value);
  if (!stored || stored->size() != 4 || operand.axes[3] != 3) return operand;
  operand.sizes.emplace();
  for (const int64_t axis : operand.axes) operand.sizes->push_back((*stored)[axis]);
  if (!goes_on || reach_ < Reach::kReshapes || !(skip_heads(operand) || skip_packed_heads(operand)))
    return operand;
  if (is_in_scores && is_private(operand.value)) skip_factor(operand.value);
  return operand;
}

// The number that a graph computes from constants and from sizes that are known. `nodes` gets the float
// nodes.
std::optional<float> OperandTracer::fold(const GraphValue& value, std::vector<GraphNode>& nodes, int depth) {
  if (value.is_constant()) return constant_number(value);
  const MaybeNode node = value.producer();
  if (!node || depth == kMostScaleSteps || value.declared().dtype != DType::kFloat32) return {};
  nodes.push_back(*node);
  if (node->is("Cast") && node->input(0).declared().dtype == DType::kInt64) {
    const std::optional<Size> size = shapes_.only_element(node->input(0));
    return size && size->is_number() ? std::optional(static_cast<float>(size->factor)) : std::nullopt;
  }
  if (!node->is("Cast") && !node->is("Sqrt") && !node->is("Reciprocal") && !node->is("Div")) return {};
  const std::optional<float> first = fold(node->input(0), nodes, depth + 1);
  if (!first || node->is("Cast")) return first;
  if (node->is("Sqrt")) return std::sqrt(*first);
  if (node->is("Reciprocal")) return 1 / *first;
  const std::optional<float> second = fold(node->input(1), nodes, depth + 1);
  return second ? std::optional(*first / *second) : std::nullopt;
}

bool OperandTracer::skip_factor(GraphValue& value) {
  const MaybeNode node = value.producer();
  if (!node || !(node->is("Mul") || node->is("Div"))) return false;
  for (size_t side = node->is("Div") ? 1 : 0; side < 2; ++side) {
    const GraphValue factor = node->input(side);
    const Sizes shape = shapes_.shape(factor);
    std::vector<GraphNode> steps;
    const std::optional<float> number =
        reach_ >= Reach::kReshapes ? fold(factor, steps) : constant_number(factor);
    if (number) {
      scale *= node->is("Div") ? 1 / *number : *number;
      for (const GraphNode& step : steps) match_.add({step});
    } else if (node->is("Mul") && factors.size() < 2 && shape &&
               (shape->empty() || *shape == std::vector{Size{1}})) {
      factors.push_back(factor);
    } else {
      continue;
    }
    match_.add({node});
    value = node->input(1 - side);
    return true;
  }
  return false;
}

bool OperandTracer::skip_transpose(AttentionOperand& operand) {
  const MaybeNode transpose = made_by(operand.value, "Transpose");
  const std::optional<Integers> order = order_of(transpose);
  if (!order || (operand.axes[3] == 3 && order->back() != 3)) return false;
  undo_transpose(operand.axes, *order);
  match_.add({transpose});
  operand.value = transpose->input(0);
  return true;
}

// Whether a Reshape gives these sizes. One of them may be left to the count of elements.
bool OperandTracer::reshapes_to(const GraphNode& reshape, const std::vector<Size>& sizes) {
  const Sizes target = shapes_.elements(reshape.input(1));
  return target && std::ranges::equal(*target, sizes, [](const Size& given, const Size& size) {
           return given == size || given == Size{-1};
         });
}

// The last two axes are swapped, while the first two are merged into one.
bool OperandTracer::skip_flat_transpose(AttentionOperand& operand) {
  const MaybeNode back = made_by(operand.value, "Reshape"),
                  transpose = made_by(input_of(back, 0), "Transpose"),
                  flat = made_by(input_of(transpose, 0), "Reshape");
  const Sizes shape = flat ? shapes_.shape(flat->input(0)) : Sizes{};
  if (!shape || shape->size() != 4 || operand.axes != Integers{0, 1, 3, 2} ||
      transpose->integers("perm") != Integers{0, 2, 1})
    return false;
  const std::vector<Size>& size = *shape;
  if (!reshapes_to(*flat, {size[0].times(size[1]), size[2], size[3]}) ||
      !reshapes_to(*back, {size[0], size[1], size[3], size[2]}))
    return false;
  match_.add({back, transpose, flat});
  operand.value = flat->input(0);
  operand.axes = kInOrder;
  return true;
}

// Each head is repeated for the queries that share it.
bool OperandTracer::skip_repeat(AttentionOperand& operand) {
  const MaybeNode merge = made_by(operand.value, "Reshape"), expand = made_by(input_of(merge, 0), "Expand"),
                  widen = made_by(input_of(expand, 0), "Unsqueeze");
  if (!widen || operand.axes != kInOrder || operand.repeats != 1 || !operand.tables.empty() ||
      shapes_.numbers(*widen, 1, "axes") != Integers{2})
    return false;
  const Sizes shape = shapes_.shape(widen->input(0)), target = shapes_.elements(expand->input(1));
  if (!shape || shape->size() != 4 || !target || target->size() != 5) return false;
  const std::vector<Size>& size = *shape;
  const Size& repeats = (*target)[2];
  const auto keeps = [](const Size& given, const Size& old) { return given == old || given == Size{1}; };
  if (!repeats.is_number() || repeats.factor < 1 || repeats.factor > INT32_MAX ||
      !std::ranges::equal(*target, std::array{size[0], size[1], repeats, size[2], size[3]}, keeps) ||
      !reshapes_to(*merge, {size[0], size[1].times(repeats), size[2], size[3]}))
    return false;
  match_.add({merge, expand, widen});
  operand.value = widen->input(0);
  operand.repeats = repeats.factor;
  return true;
}

// Whether a table of cosines or sines holds the same angles twice, as our kernels assume.
bool OperandTracer::has_equal_halves(GraphValue table) {
  int64_t axis = -1;  // that becomes the table's last, counted from the end
  while (const MaybeNode node = table.producer()) {
    const Sizes shape = shapes_.shape(table);
    if (!shape) return false;
    const int64_t rank = std::ssize(*shape);
    table = node->input(0);
    if (node->is("Concat")) {
      return node->inputs().size() == 2 && node->input(1) == table &&
             from_front(node->integer("axis", 0), rank) == rank + axis;
    }
    if (const std::optional<Integers> order = order_of(made_by(node->output(), "Transpose"), rank)) {
      axis = (*order)[rank + axis] - rank;
    } else if (node->is("Unsqueeze")) {
      const std::optional<Integers> added = shapes_.numbers(*node, 1, "axes");
      if (!added || added->size() != 1 || from_front(added->front(), rank) >= rank + axis) return false;
    } else if (!node->is("Cos") && !node->is("Sin") && !node->is("Cast") &&
               !(node->is("Mul") && constant_number(node->input(1)))) {
      return false;
    }
  }
  return false;
}

bool OperandTracer::skip_rotary(AttentionOperand& operand) {
  const MaybeNode sum = made_by(operand.value, "Add");
  if (!sum || operand.axes[3] != 3 || !operand.tables.empty()) return false;
  for (const GraphValue& term : sum->inputs()) {
    const MaybeNode swapped = made_by(input_of(made_by(term, "Mul"), 0), "Concat");
    const MaybeNode negation = made_by(input_of(swapped, 0), "Neg");
    const std::optional<SpelledRotary> rotary = negation ? find_rotary(*negation, shapes_) : std::nullopt;
    if (!rotary || shapes_.shape(rotary->x)->back() != Size{2 * rotary->half}) continue;
    for (const GraphValue& table : {rotary->cos, rotary->sin}) {
      const Sizes shape = shapes_.shape(table);
      const bool serves_all_heads = shape && shape->size() == 4 && (*shape)[operand.axes[1]] == Size{1};
      if (!serves_all_heads || !has_equal_halves(table)) return false;
    }
    for (const GraphNode& node : rotary->nodes) match_.add({node});
    operand.tables = {{rotary->cos, operand.axes}, {rotary->sin, operand.axes}};
    operand.value = rotary->x;
    return true;
  }
  return false;
}

// The size of a head, if the node only splits the last axis of [batch, tokens, width] to get this rank.
std::optional<int64_t> OperandTracer::head_size_after(const MaybeNode& reshape, size_t rank) {
  if (!reshape) return {};
  const Sizes flat = shapes_.shape(reshape->input(0));
  const Sizes split = shapes_.shape(reshape->output());
  if (!flat || flat->size() != 3 || !split || split->size() != rank || !split->back().is_number() ||
      split->back().factor < 1 || !std::equal(flat->begin(), flat->begin() + 2, split->begin()))
    return {};
  return split->back().factor;
}

bool OperandTracer::skip_heads(AttentionOperand& operand) {
  const MaybeNode reshape = made_by(operand.value, "Reshape");
  const std::optional<int64_t> size = head_size_after(reshape, 4);
  if (!size) return false;
  match_.add({reshape});
  operand.value = reshape->input(0);
  operand.columns = {*size, 1, 0};
  return true;
}

// One part of [batch, tokens, parts, heads, size], picked by a Gather, or by a Split and a Squeeze.
bool OperandTracer::skip_packed_heads(AttentionOperand& operand) {
  constexpr int64_t kRank = 5;
  constexpr int64_t kPartAxis = 2;
  const MaybeNode picker = operand.value.producer();
  if (!picker || !(picker->is("Gather") || picker->is("Squeeze"))) return false;
  const std::optional<Integers> given = shapes_.numbers(*picker, 1, "axes");
  if (!given || given->size() != 1) return false;
  std::optional<int64_t> part;
  if (picker->is("Gather")) part = given->front();
  const int64_t picked_axis = from_front(part ? picker->integer("axis", 0) : given->front(), kRank);
  if (picked_axis < 0 || picked_axis >= kRank) return false;

  Integers axes;  // as the operand's, and then that of the parts
  for (const int64_t axis : operand.axes) axes.push_back(axis < picked_axis ? axis : axis + 1);
  axes.push_back(picked_axis);
  std::vector<GraphNode> nodes = {*picker};
  GraphValue value = picker->input(0);
  for (MaybeNode node; (node = value.producer()) && !node->is("Reshape"); value = node->input(0)) {
    if (const std::optional<Integers> order = order_of(made_by(value, "Transpose"), kRank)) {
      undo_transpose(axes, *order);
    } else if (!part && node->is("Split") && from_front(node->integer("axis", 0), kRank) == axes.back()) {
      const std::vector<GraphValue> outputs = node->outputs();
      if (shapes_.numbers(*node, 1, "split") != Integers(outputs.size(), 1)) return false;
      part = std::ranges::find(outputs, value) - outputs.begin();
    } else {
      return false;
    }
    nodes.push_back(*node);
  }
  const MaybeNode reshape = made_by(value, "Reshape");
  const std::optional<int64_t> size = head_size_after(reshape, kRank);
  if (!size || !part || axes.back() != kPartAxis || axes[3] != kRank - 1) return false;
  const Size parts = (*shapes_.shape(value))[kPartAxis];
  if (!parts.is_number() || *part < 0 || *part >= parts.factor) return false;

  for (const GraphNode& node : nodes) match_.add({node});
  match_.add({reshape});
  operand.value = reshape->input(0);
  for (size_t i = 0; i < 4; ++i) operand.axes[i] = axes[i] < kPartAxis ? axes[i] : axes[i] - 1;
  operand.columns = {*size, parts.factor, *part};
  return true;
}

}  // namespace catlass::ep
