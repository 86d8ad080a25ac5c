// Attention, as torch's exporters write it in plain ops.
#include <cmath>

#include "ep/patterns/attention_operands.h"

namespace catlass::ep {
namespace {

// Whether queries and keys are turned by the same angles, or neither is turned.
bool are_turned_alike(const AttentionOperand& q, const AttentionOperand& k) {
  return std::ranges::equal(q.tables, k.tables, {}, untransposed, untransposed) &&
         (q.tables.empty() || (*q.sizes)[2] == (*k.sizes)[2]);
}

// softmax(q @ k * scale + mask) @ v
class AttentionMatch {
 public:
  AttentionMatch(const GraphNode& softmax, SymbolicShapes& shapes, Reach reach)
      : softmax_(softmax),
        shapes_(shapes),
        reach_(reach),
        match_(softmax),
        tracer_(match_, shapes, reach),
        mask_{softmax.api, nullptr} {}

  std::optional<Group> find() {
    const MaybeNode scores = find_scores();
    const MaybeNode weighted = find_weighted();
    if (!scores || !weighted) return {};
    const AttentionOperand q = tracer_.trace(scores->input(0), kInOrder, true);
    const AttentionOperand k = tracer_.trace(scores->input(1), {0, 1, 3, 2}, true);
    const AttentionOperand v = tracer_.trace(weighted->input(1), kInOrder, false);
    const int64_t axis = softmax_.integer("axis", softmax_.since_version() >= 13 ? -1 : 1);
    if (!q.sizes || !k.sizes || !v.sizes || (axis != -1 && axis != 3) || q.repeats != 1 ||
        k.repeats != v.repeats || !are_turned_alike(q, k) || !trace_mask(scores->input(1)))
      return {};
    Attributes attributes = {
        {"q_axes", q.axes},       {"k_axes", k.axes},       {"v_axes", v.axes},
        {"q_columns", q.columns}, {"k_columns", k.columns}, {"v_columns", v.columns},
        {"repeats", k.repeats},   {"scale", tracer_.scale}, {"cuts_mask", int64_t{cuts_mask_}}};
    match_.add({scores, weighted});
    const GraphNode last = follow_result(*weighted, *q.sizes, v.sizes->back(), attributes);

    const GraphValue absent = {softmax_.api, nullptr};
    std::vector<GraphValue> inputs = {q.value, k.value, v.value, mask_};
    tracer_.factors.resize(2, absent);
    inputs.insert(inputs.end(), tracer_.factors.begin(), tracer_.factors.end());
    for (const Arranged& table : q.tables) {
      inputs.push_back(table.value);
      attributes["table_axes"] = table.axes;
    }
    return match_.finish(last, inputs, attributes);
  }

 private:
  // Takes the nodes that bring each token's heads together, and returns the group's last.
  GraphNode follow_result(const GraphNode& weighted, const std::vector<Size>& q, const Size& value_size,
                          Attributes& attributes) {
    const Integers by_token = {0, 2, 1, 3};
    const MaybeNode transpose = used_only_by(weighted, "Transpose");
    if (order_of(transpose) != by_token) return weighted;
    match_.add({transpose});
    attributes["y_axes"] = by_token;
    const MaybeNode reshape = used_only_by(transpose, "Reshape");
    if (!reshape || reach_ < Reach::kReshapes ||
        shapes_.reshaped(*reshape, std::vector{q[0], q[2], q[1], value_size}) !=
            std::vector{q[0], q[2], q[1].times(value_size)})
      return *transpose;
    match_.add({reshape});
    attributes["joins_heads"] = int64_t{1};
    return *reshape;
  }

  void skip_cast(GraphValue& value) {
    if (const MaybeNode cast = made_by(value, "Cast"); cast && is_float(cast->input(0).declared().dtype)) {
      match_.add({cast});
      value = cast->input(0);
    }
  }

  MaybeNode find_scores() {
    GraphValue value = softmax_.input(0);
    skip_cast(value);
    if (const MaybeNode sum = made_by(value, "Add")) {
      const auto is_scores = [](const GraphValue& term) {
        const MaybeNode node = term.producer();
        return made_by(term, "MatMul") || (node && !node->is("Where") && made_by(node->input(0), "MatMul"));
      };
      const size_t side = !is_scores(sum->input(0));
      match_.add({sum});
      mask_ = sum->input(1 - side);
      value = sum->input(side);
    }
    tracer_.skip_factor(value);
    return made_by(value, "MatMul");
  }

  MaybeNode find_weighted() {
    MaybeNode weights = softmax_;
    // Where(IsNaN(w), 0, w) gives zeros to a query that sees no key, as our kernels do.
    for (const GraphNode& user : softmax_.output().users()) {
      const MaybeNode guard = user.is("IsNaN") ? used_only_by(user, "Where") : std::nullopt;
      if (!guard || constant_number(guard->input(1)) != 0 || guard->input(2) != softmax_.output()) continue;
      match_.add({user, guard});
      weights = guard;
    }
    while (const MaybeNode cast = used_only_by(weights, "Cast")) {
      if (!is_float(cast->output().declared().dtype)) return {};
      match_.add({weights = cast});
    }
    const MaybeNode product = used_only_by(weights, "MatMul");
    return product && product->input(0) == weights->output() ? product : std::nullopt;
  }

  // `keys` is the second operand of the scores.
  bool trace_mask(GraphValue keys) {
    if (!mask_.handle) return true;
    const Sizes shape = shapes_.shape(mask_);
    if (shape && (shape->empty() || shape->size() > 4 || shape->back() == Size{1})) return false;
    if (reach_ == Reach::kProducts) return true;
    const MaybeNode choice = made_by(mask_, "Where");
    if (choice && mask_.only_user() && constant_number(choice->input(1)) == 0 &&
        constant_number(choice->input(2)) == -INFINITY) {
      match_.add({choice});
      mask_ = choice->input(0);
    }
    while (const MaybeNode scaled = made_by(keys, "Mul"))
      keys = scaled->input(constant_number(scaled->input(0)) ? 1 : 0);
    const MaybeNode slice = made_by(mask_, "Slice");
    const auto cut = cut_of(slice, shapes_);
    const Sizes sizes = shapes_.shape(keys);
    if (cut && mask_.only_user() && sizes && sizes->size() == 4 &&
        *cut == std::pair(Size{0}, sizes->back())) {
      match_.add({slice});
      mask_ = slice->input(0);
      cuts_mask_ = true;
    }
    return true;
  }

  const GraphNode& softmax_;
  SymbolicShapes& shapes_;
  const Reach reach_;
  Match match_;
  OperandTracer tracer_;
  GraphValue mask_;
  bool cuts_mask_ = false;
};

}  // namespace

std::optional<Group> match_attention(const GraphNode& softmax, SymbolicShapes& shapes) {
  for (const Reach reach : {Reach::kRotary, Reach::kReshapes, Reach::kTransposes, Reach::kProducts}) {
    if (const std::optional<Group> group = AttentionMatch(softmax, shapes, reach).find()) return group;
  }
  return {};
}

}  // namespace catlass::ep
